#pragma once

// AWS Signature Version 4. libcurl can sign too, but 7.88 neither sorts a query nor encodes a path
// as S3 expects (curl's issues 9717 and 13754).

#include "fs/http_client.h"
#include "fs/s3/settings.h"

namespace convoy::fs {

std::string sha256_hex(std::string_view bytes);
std::string md5_base64(std::string_view bytes);

/// Adds the headers that authorise `request` now. Its URL must be encoded, with the query sorted.
void sign(HttpRequest& request, const std::string& body_hash, const AwsSettings& settings);

}  // namespace convoy::fs
