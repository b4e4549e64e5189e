#pragma once

#include <string>

#include "base/environment.h"

namespace convoy::fs {

struct AwsSettings {
  std::string access_key;
  std::string secret_key;
  std::string session_token;
  std::string region;
  std::string endpoint;  ///< Empty for Amazon's own.
  std::string addressing_style;
  std::string ca_bundle;
};

/// From the variables, or else the profile files. Throws a lasting Fault if they do not suffice.
AwsSettings read_aws_settings(const Environment& environment);

}  // namespace convoy::fs
