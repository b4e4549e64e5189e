convoy_component(train_embedding WITH_TORCH
  SOURCES dense_mirror.cpp embedding_session.cpp module_saves.cpp shrink_log.cpp table_saves.cpp
  USES convoy_train_reduce convoy_train_state)
