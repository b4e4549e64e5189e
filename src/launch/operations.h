#pragma once

#include "launch/cluster/local_jobs.h"
#include "launch/cluster/rendezvous.h"
#include "launch/cluster/requests.h"
#include "launch/hook_events.h"
#include "launch/inspect/inspector.h"
#include "launch/record/event_hook.h"
#include "launch/supervise/supervisor.h"

namespace convoy::launch {

/// What a launcher does for the job's operator: it answers `convoy stacks` and `convoy save`, and
/// diagnoses hangs with the other nodes.
class Operations {
 public:
  struct Context {
    net::Loop& loop;
    const JobSpec& spec;
    const std::string& node_id;
    Logs& logs;
    Recorder& recorder;
    Rendezvous& rendezvous;
    Supervisor& supervisor;
    EventHook& hook;
  };

  explicit Operations(const Context& context);
  Operations(const Operations&) = delete;
  Operations& operator=(const Operations&) = delete;

  void on_store_update(const store::Update& update) { responder_.on_update(update); }
  void on_event(const membership::Event& event);

 private:
  void answer(const NodeRequest& request, const Responder::Reply& reply);
  void send(NodeRequest request, Inquiry::Options options);
  void diagnose_hang(Duration quiet, bool is_kill_due);
  void on_progress();
  void announce_hang(const Diagnosis& diagnosis);

  Context context_;
  JobKeys keys_;
  LocalJobServer local_server_;
  Responder responder_;
  Inspector inspector_;
  std::list<Inquiry> inquiries_;
  membership::StatePtr state_;
  bool has_told_hang_ = false;
  HookEvents hook_events_;
};

}  // namespace convoy::launch
