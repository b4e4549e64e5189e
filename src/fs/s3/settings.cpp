#include "fs/s3/settings.h"

#include <algorithm>

#include "base/error.h"
#include "base/fd.h"
#include "fs/retry.h"
#include "fs/url.h"

namespace convoy::fs {
namespace {

using Profile = std::map<std::string, std::string>;

constexpr std::size_t kMaxProfileFileBytes = std::size_t{16} << 20;

template <typename... Parts>
[[noreturn]] void refuse(const Parts&... parts) {
  throw Fault(false, concat(parts...));
}

std::string profile_file(const Environment& environment, const std::string& variable,
                         std::string_view name) {
  std::string path = lookup(environment, variable).value_or(concat("~/.aws/", name));
  if (!path.starts_with("~/")) return path;
  return concat(lookup(environment, "HOME").value_or(""), path.substr(1));
}

std::string_view without_comment(std::string_view line) {
  for (std::size_t at = 0; at < line.size(); ++at) {
    const bool begins_word = at == 0 || line[at - 1] == ' ' || line[at - 1] == '\t';
    if (begins_word && (line[at] == '#' || line[at] == ';')) return trim(line.substr(0, at));
  }
  return line;
}

/// Adds the settings of the profile `name`, and says whether the file has it. Those nested under
/// `s3 =` count as the profile's own, and those nested under another service not at all.
bool read_profile(const std::string& path, const std::string& name, Profile& profile) {
  const std::optional<std::string> file = read_file(path, kMaxProfileFileBytes + 1);
  if (!file && (errno == ENOENT || errno == ENOTDIR)) return false;
  if (!file) refuse("cannot read ", path, ": ", errno_text(errno));
  if (file->size() > kMaxProfileFileBytes) refuse(path, " is larger than 16 MiB");
  std::string_view text = *file;
  if (text.starts_with("\xEF\xBB\xBF")) text.remove_prefix(3);
  if (text.find('\0') != std::string_view::npos) refuse(path, " is not UTF-8; save it as that");

  bool found = false;
  bool inside = false;
  std::string service;
  std::size_t outer_indent = 0;
  while (!text.empty()) {
    const std::string_view raw = text.substr(0, text.find_first_of("\r\n"));
    text.remove_prefix(std::min(raw.size() + 1, text.size()));
    const std::string_view line = without_comment(trim(raw));
    if (line.starts_with('[') && line.ends_with(']')) {
      std::string_view title = trim(line.substr(1, line.size() - 2));
      if (title.starts_with("profile ")) title = trim(title.substr(8));
      inside = title == name || title == concat('"', name, '"');
      found = found || inside;
      service.clear();
    } else if (const auto equals = line.find('='); inside && equals != std::string_view::npos) {
      const std::string key = lower_case(trim(line.substr(0, equals)));
      const std::string_view value = trim(line.substr(equals + 1));
      if (const auto indent = raw.find_first_not_of(" \t");
          service.empty() || indent <= outer_indent) {
        service = value.empty() ? key : "";
        outer_indent = indent;
      }
      if (!value.empty() && (service.empty() || service == "s3")) profile[key] = value;
    }
  }
  return found;
}

void check(const AwsSettings& settings) {
  const std::string in_headers = settings.access_key + settings.session_token;
  if (std::ranges::any_of(in_headers, [](unsigned char c) { return c < ' '; })) {
    refuse("the AWS access key or session token holds a control character");
  }
  if (percent_encode(settings.region) != settings.region) {
    refuse("'", settings.region, "' is no AWS region");
  }
  if (settings.endpoint.empty()) return;
  const std::string scheme = parse_url(settings.endpoint).scheme;
  if ((scheme != "http" && scheme != "https") || settings.endpoint.find('@') != std::string::npos) {
    refuse("the endpoint (AWS_ENDPOINT_URL) must be http:// or https:// and a host, with no user");
  }
}

}  // namespace

AwsSettings read_aws_settings(const Environment& environment) {
  const auto named = lookup(environment, "AWS_PROFILE");
  const std::string name = named.value_or("default");
  const std::string config = profile_file(environment, "AWS_CONFIG_FILE", "config");
  const std::string credentials =
      profile_file(environment, "AWS_SHARED_CREDENTIALS_FILE", "credentials");
  Profile profile;
  const bool in_config = read_profile(config, name, profile);
  if (!read_profile(credentials, name, profile) && !in_config && named && name != "default") {
    refuse("the profile '", name, "' (AWS_PROFILE) is in neither ", credentials, " nor ", config);
  }

  const auto variable = [&](const std::string& wanted, const std::string& otherwise = "") {
    return std::string(trim(lookup(environment, wanted).value_or(otherwise)));
  };
  AwsSettings settings{
      .access_key = variable("AWS_ACCESS_KEY_ID"),
      .secret_key = variable("AWS_SECRET_ACCESS_KEY"),
      .session_token = variable("AWS_SESSION_TOKEN"),
      .region = variable("AWS_REGION", variable("AWS_DEFAULT_REGION", profile["region"])),
      .endpoint =
          variable("AWS_ENDPOINT_URL_S3", variable("AWS_ENDPOINT_URL", profile["endpoint_url"])),
      .addressing_style = profile["addressing_style"],
      .ca_bundle = variable("AWS_CA_BUNDLE", profile["ca_bundle"])};
  if (settings.region.empty()) settings.region = "us-east-1";
  // The three belong together, so they all come from one place.
  if (settings.access_key.empty() && settings.secret_key.empty()) {
    if (profile.contains("role_arn")) {
      refuse("the profile '", name, "' assumes a role, which Convoy cannot. Export its keys, as ",
             "`aws configure export-credentials --format env` prints them");
    }
    settings.access_key = profile["aws_access_key_id"];
    settings.secret_key = profile["aws_secret_access_key"];
    settings.session_token = profile["aws_session_token"];
  }
  if (settings.access_key.empty() || settings.secret_key.empty()) {
    refuse("there are no credentials. Set both AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or ",
           "put both into the profile '", name, "' in ", credentials);
  }
  check(settings);
  return settings;
}

}  // namespace convoy::fs
