convoy_component(train_optim WITH_TORCH
  SOURCES amp.cpp dgc.cpp followed_tables.cpp gradient_merge.cpp lamb.cpp lars.cpp local_sgd.cpp settings/fields.cpp
          settings/file.cpp settings/paddle_names.cpp settings/rules.cpp sharding.cpp
          sync_batch_norm.cpp tensors.cpp update_pipeline.cpp
  USES convoy_train_embedding)
