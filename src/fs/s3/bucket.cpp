#include "fs/s3/bucket.h"

#include <algorithm>

#include "base/error.h"
#include "fs/s3/signature.h"
#include "fs/url.h"

namespace convoy::fs {
namespace {

bool code_may_pass(std::string_view code) {
  return code == "InternalError" || code == "SlowDown" || code == "ServiceUnavailable" ||
         code == "RequestTimeout" || code == "OperationAborted" ||
         code == "ConditionalRequestConflict" || code == "XAmzContentSHA256Mismatch";
}

std::string describe(const S3Reply& reply, const AwsSettings& settings) {
  std::string text = concat("HTTP ", reply.http.status);
  if (reply.xml.name == "Error") text += concat(' ', reply.xml["Code"], ": ", reply.xml["Message"]);
  for (const std::string& secret : {settings.secret_key, settings.session_token}) {
    if (!secret.empty()) text = replace_all(std::move(text), secret, "***");
  }
  return text;
}

}  // namespace

Bucket::Bucket(std::string name, const Environment& environment)
    : name_(std::move(name)),
      environment_(environment),
      timeout_(storage_timeout(environment)),
      http_(environment) {}

std::string Bucket::failure(std::string_view verb, const std::string& key) const {
  return concat("cannot ", verb, " s3://", name_, '/', key);
}

S3Reply Bucket::attempt(const S3Request& request, Duration limit) {
  const AwsSettings aws = settings();
  MemorySource body(request.body);
  HttpRequest http{request.method, url_of(request, aws), request.headers,
                   &body,          request.receiver,     aws.ca_bundle};
  sign(http, sha256_hex(request.body), aws);
  S3Reply reply{.http = http_.send(http, limit)};
  reply.xml = parse_xml(reply.http.body);

  // A copy, or the end of an upload, can fail after the status 200 has been sent.
  if (reply.http.ok() && reply.xml.name != "Error") {
    if (request.result.empty() || reply.xml.name == request.result) return reply;
    throw Fault(true, concat("the reply is no ", request.result));
  }
  reply.error = request.method == "HEAD" ? concat(reply.http.status) : reply.xml["Code"];
  if (std::ranges::count(request.expected, reply.error) > 0) return reply;

  const std::string region = reply.http.header("x-amz-bucket-region");
  const bool is_elsewhere =
      !region.empty() && region != aws.region && percent_encode(region) == region;
  if (is_elsewhere) {
    const std::scoped_lock lock(mutex_);
    true_region_ = region;
  }
  throw Fault(is_elsewhere || reply.http.asks_for_retry() || code_may_pass(reply.error),
              describe(reply, aws));
}

S3Reply Bucket::call(const std::string& failure, const S3Request& request) {
  return Retry(failure, timeout_).run([&] { return attempt(request, timeout_); });
}

AwsSettings Bucket::settings() {
  // Read each time: a job outlives temporary keys, which another program renews in the file.
  AwsSettings settings = read_aws_settings(environment_);
  const std::scoped_lock lock(mutex_);
  if (!true_region_.empty()) settings.region = true_region_;
  return settings;
}

std::string Bucket::url_of(const S3Request& request, const AwsSettings& settings) const {
  const bool is_amazon = settings.endpoint.empty();
  Url url = parse_url(is_amazon ? concat("https://s3.", settings.region, ".amazonaws.com",
                                         settings.region.starts_with("cn-") ? ".cn" : "")
                                : settings.endpoint);
  // Amazon's certificate covers one more label, and only in lower case.
  const bool fits_host = lower_case(name_) == name_ && name_.find_first_of("._") == name_.npos;
  if (settings.addressing_style == "virtual" ||
      (is_amazon && fits_host && settings.addressing_style != "path")) {
    url.authority = concat(name_, '.', url.authority);
  } else {
    url.path = join_path(url.path, name_);
  }
  if (!request.key.empty()) url.path = join_path(url.path, percent_encode(request.key, "/"));
  std::string text = concat(url.scheme, "://", url.authority, url.path);
  char separator = '?';
  for (const auto& [name, value] : request.query) {
    text += concat(separator, name, '=', percent_encode(value));
    separator = '&';
  }
  return text;
}

}  // namespace convoy::fs
