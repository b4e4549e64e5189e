convoy_component(train_session WITH_TORCH
  SOURCES epoch_loop.cpp evaluation.cpp job_core.cpp replica_sync.cpp save_requests.cpp
          state_transfer.cpp step_commit.cpp step_loop.cpp step_report.cpp step_saves.cpp
          step_state.cpp training_session.cpp unchanged_tensors.cpp
  USES convoy_train_data convoy_train_optim convoy_recovery)
