convoy_component(train_reduce WITH_TORCH
  SOURCES all_gather.cpp bucket_plan.cpp buckets.cpp buffer_broadcast.cpp exchange.cpp
          gradient_sum.cpp optimizer_reduction.cpp reducer.cpp replica.cpp step_buffers.cpp
          sum_buffers.cpp
  USES convoy_train_comm)
