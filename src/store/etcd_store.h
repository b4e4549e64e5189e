#pragma once

#include "net/http.h"
#include "store/store.h"

namespace convoy::store {

struct EtcdOptions {
  std::vector<net::Endpoint> endpoints;
  std::optional<net::TlsFiles> tls;
  std::string user;
  std::string password;
  Duration request_timeout = 3s;  ///< After it, the next endpoint is tried.
};

/// A client of etcd 3.4 or later. etcd rounds a lease up to whole seconds, and to its own minimum.
std::unique_ptr<Store> open_etcd(net::Loop& loop, EtcdOptions options);

}  // namespace convoy::store
