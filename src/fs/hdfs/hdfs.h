#pragma once

#include "fs/storage.h"
#include "fs/url.h"

namespace convoy::fs {

/// Through the user's `hadoop fs`. Without a name node it is Hadoop's default one, where a relative
/// path counts from the user's home.
std::shared_ptr<Storage> hadoop_storage(const std::string& name_node,
                                        const Environment& environment);

/// For webhdfs:// and swebhdfs://, with the authority [USER@]HOST[:PORT].
std::shared_ptr<Storage> webhdfs_storage(const Url& url, const Environment& environment);

}  // namespace convoy::fs
