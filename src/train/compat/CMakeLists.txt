convoy_component(train_compat WITH_TORCH
  SOURCES autograd_hooks.cpp bucket_allocator.cpp parallel_copy.cpp
  USES convoy_base Convoy::torch)
