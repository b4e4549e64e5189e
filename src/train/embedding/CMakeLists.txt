convoy_component(train_embedding WITH_TORCH
  SOURCES bags.cpp dense_mirror.cpp embedding_session.cpp module_saves.cpp prefetches.cpp
          shrink_log.cpp table_gradients.cpp table_saves.cpp trainer_role.cpp
  USES convoy_train_reduce convoy_train_state)
