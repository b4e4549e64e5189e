#include "fs/curl.h"

#include <dlfcn.h>

#include "base/text.h"
#include "fs/retry.h"

namespace convoy::fs {
namespace {

[[noreturn]] void fail_to_load(const char* reason) {
  throw Fault(false, concat("this needs libcurl (", reason,
                            "). On Debian or Ubuntu: sudo apt-get install libcurl4"));
}

Curl load() {
  void* library = ::dlopen("libcurl.so.4", RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) fail_to_load(::dlerror());
  const auto find = [library]<typename Function>(Function*& function, const char* name) {
    function = reinterpret_cast<Function*>(::dlsym(library, name));
    if (function == nullptr) fail_to_load(::dlerror());
  };
  decltype(&curl_global_init) global_init = nullptr;
  find(global_init, "curl_global_init");
  Curl api{};
  find(api.easy_init, "curl_easy_init");
  find(api.easy_setopt, "curl_easy_setopt");
  find(api.easy_strerror, "curl_easy_strerror");
  find(api.easy_cleanup, "curl_easy_cleanup");
  find(api.slist_append, "curl_slist_append");
  find(api.slist_free_all, "curl_slist_free_all");
  find(api.multi_init, "curl_multi_init");
  find(api.multi_add_handle, "curl_multi_add_handle");
  find(api.multi_perform, "curl_multi_perform");
  find(api.multi_wait, "curl_multi_wait");
  find(api.multi_info_read, "curl_multi_info_read");
  find(api.multi_remove_handle, "curl_multi_remove_handle");
  find(api.multi_cleanup, "curl_multi_cleanup");
  const CURLcode code = global_init(CURL_GLOBAL_DEFAULT);
  if (code != CURLE_OK) fail_to_load(api.easy_strerror(code));
  return api;
}

}  // namespace

const Curl& curl() {
  static const Curl api = load();
  return api;
}

}  // namespace convoy::fs
