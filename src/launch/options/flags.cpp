// The one table of flags. Command line, environment, config file, help and completion all read it.

#include "launch/options/flags.h"

#include <array>
#include <set>

#include "base/error.h"
#include "net/address.h"

namespace convoy::launch {
namespace {

using enum Flag::Kind;

constexpr std::string_view kNoHeter = "Convoy has no heterogeneous or federated mode";
constexpr std::string_view kNoMapping = "Convoy does not map ranks from a cluster description";

// clang-format off
constexpr std::array kFlags = std::to_array<Flag>({
  {"nproc-per-node", kValue, "PET_NPROC_PER_NODE PADDLE_NPROC_PER_NODE", "Workers", "N",
   "a number, or auto, cpu, gpu, xpu (one for each device, else 1)"},
  {"devices gpus xpus npus selected-gpus selected-xpus", kValue, "PADDLE_DEVICES", "Workers", "LIST",
   "use these of the visible devices"},
  {"module m", kSwitch, "PET_MODULE", "Workers", "", "run SCRIPT as `python -m` would"},
  {"no-python", kSwitch, "PET_NO_PYTHON", "Workers", "", "execute SCRIPT itself"},
  {"numa-binding", kValue, "", "Workers", "MODE", "node, socket, exclusive or core-complex"},
  {"run-path", kSwitch, "PET_RUN_PATH", "", "", "run SCRIPT with Python, whatever its name"},
  {"virtual-local-rank", kSwitch, "PET_VIRTUAL_LOCAL_RANK", "", "",
   "show each worker its device alone, with LOCAL_RANK=0"},
  {"role", kValue, "PET_ROLE", "", "NAME", "the workers' ROLE_NAME"},
  {"backend", kValue, "", "", "NAME", "the workers' PADDLE_DISTRI_BACKEND"},
  {"legacy", kPaddleSwitch, "", "", "", "also set the device lists of Paddle's older launcher"},
  {"auto-parallel-config", kValue, "PADDLE_AUTO_PARALLEL_CONFIG", "", "FILE",
   "run Paddle's tuner stage as FILE says"},
  {"auto-cluster-config", kPaddleSwitch, "PADDLE_AUTO_CLUSTER", "", "",
   "the workers' PADDLE_AUTO_CLUSTER"},

  {"nnodes np", kValue, "PET_NNODES PADDLE_NNODES PADDLE_ELASTIC_NP", "Nodes", "N|MIN:MAX",
   "how many nodes (1, or Slurm's)"},
  {"master", kValue, "PADDLE_MASTER", "Nodes", "HOST:PORT",
   "where the nodes meet; or etcd://HOST:PORT,..."},
  {"node-rank rank", kValue, "PET_NODE_RANK PADDLE_RANK", "Nodes", "N", "the rank this node asks for"},
  {"job-id rdzv-id", kValue, "PET_RDZV_ID PADDLE_JOB_ID PADDLE_ELASTIC_JOB_ID", "Nodes", "NAME",
   "the same on all nodes (default)"},
  {"host local-addr", kValue, "PET_LOCAL_ADDR POD_IP", "Nodes", "ADDRESS",
   "where peers reach this node"},
  {"ips", kValue, "PADDLE_IPS", "Nodes", "LIST", "all nodes in rank order, in place of --master"},
  {"token-file", kValue, "CONVOY_TOKEN_FILE", "Nodes", "FILE",
   "authenticate the nodes; or set CONVOY_TOKEN"},
  {"join-timeout", kValue, "", "Nodes", "SECONDS", "how long to wait for missing nodes (600)"},
  {"standalone", kSwitch, "PET_STANDALONE", "", "", "run on this node alone"},
  {"master-addr", kValue, "PET_MASTER_ADDR", "", "HOST", "the host of --master"},
  {"master-port", kValue, "PET_MASTER_PORT", "", "PORT",
   "the port of --master; on one node, MASTER_PORT"},
  {"rdzv-endpoint", kValue, "PET_RDZV_ENDPOINT", "", "HOST:PORT", "like --master"},
  {"rdzv-backend", kValue, "PET_RDZV_BACKEND", "", "NAME", "static, c10d, etcd or etcd-v2"},
  {"rdzv-conf", kValue, "PET_RDZV_CONF", "", "KEY=VALUE,...", "torchrun's rendezvous settings"},
  {"elastic-server", kValue, "PADDLE_ELASTIC_SERVER", "", "HOST:PORT",
   "etcd, with Paddle's exit code 101"},
  {"etcd-cacert", kValue, "CONVOY_ETCD_CACERT", "", "FILE", "use TLS, and trust this authority"},
  {"etcd-cert", kValue, "CONVOY_ETCD_CERT", "", "FILE", "use TLS, with this client certificate"},
  {"etcd-key", kValue, "CONVOY_ETCD_KEY", "", "FILE", "that certificate's key"},
  {"etcd-user", kValue, "CONVOY_ETCD_USER", "", "NAME", "with the password in CONVOY_ETCD_PASSWORD"},
  {"etcd-password-file", kValue, "", "", "FILE", "or in this file"},
  {"start-port", kValue, "PADDLE_START_PORT FLAGS_START_PORT", "", "PORT",
   "each node's first worker port under --ips (6070)"},
  {"sort-ip", kPaddleSwitch, "PADDLE_SORT_IP", "", "", "rank the nodes by address"},

  {"hosts", kValue, "", "Over ssh", "LIST", "start on these hosts, from this terminal"},
  {"hostfile", kValue, "", "Over ssh", "FILE", "or on those in a file of Open MPI or DeepSpeed"},
  {"export", kValue, "", "Over ssh", "LIST", "more variables to send to them, as in HF_TOKEN,AWS_*"},
  {"ssh-command", kValue, "CONVOY_SSH_COMMAND", "Over ssh", "COMMAND", "with its options (ssh)"},

  {"max-restarts max-restart", kValue, "PET_MAX_RESTARTS PADDLE_MAX_RESTART", "Failures", "N",
   "for the whole job (0; 3 with a node range or etcd)"},
  {"shutdown-timeout grace-period", kValue, "PET_SHUTDOWN_TIMEOUT TORCH_ELASTIC_SHUTDOWN_TIMEOUT",
   "Failures", "SECONDS", "between a worker's signal and its SIGKILL (30)"},
  {"elastic-timeout", kValue, "PADDLE_ELASTIC_TIMEOUT", "Failures", "SECONDS",
   "how long a range waits for more nodes (30)"},
  {"hang-timeout", kValue, "", "Failures", "SECONDS",
   "kill a worker that stalls this long; 0: never (job.steps adapts it)"},
  {"report-hang-after", kValue, "", "", "SECONDS",
   "say who waits for whom after this long without progress; 0: never (300)"},
  {"on-event", kValue, "CONVOY_ON_EVENT", "Failures", "COMMAND",
   "run it on a failure, hang, recovery, NaN or the end, with JSON as input"},
  {"on-event-timeout", kValue, "", "", "SECONDS", "after which that command is killed (30)"},
  {"disable-torch-hooks", kSwitch, "CONVOY_DISABLE_TORCH_HOOKS", "", "",
   "count no steps of an unchanged script, and read no flight recorder"},
  {"chaos", kSwitch, "", "Failures", "", "kill workers of job.steps at random, to try recovery"},
  {"chaos-interval", kValue, "", "", "SECONDS", "the mean time between those kills (5)"},
  {"cold-restarts", kSwitch, "CONVOY_COLD_RESTARTS", "Failures", "",
   "start every worker by exec, with no fork server"},
  {"preload", kValue, "", "", "LIST", "more Python modules for the fork server to import"},
  {"health-check", kValue, "", "Failures", "COMMAND", "keep this node out until the command passes"},
  {"health-check-timeout", kValue, "", "", "SECONDS", "after which the check has failed (60)"},
  {"lease-time", kValue, "PADDLE_ELASTIC_TTL", "", "SECONDS",
   "how long a silent node counts as alive (10)"},
  {"elastic-level", kValue, "PADDLE_ELASTIC_LEVEL", "", "LEVEL",
   "-1: no recovery; 0: from lost nodes; 1: also from failed workers"},
  {"elastic-pre-hook", kValue, "", "", "COMMAND", "a shell command to run before each start"},
  {"signals-to-handle", kValue, "PET_SIGNALS_TO_HANDLE", "", "LIST",
   "the signals that stop the job (SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGABRT)"},

  {"checkpoint-dir", kValue, "CONVOY_CHECKPOINT_DIR", "Checkpoints", "DIR",
   "where job.epochs and job.steps save; also s3:// or hdfs://"},
  {"save-interval", kValue, "CONVOY_SAVE_INTERVAL", "Checkpoints", "SECONDS", "between saves (300)"},
  {"snapshot-budget", kValue, "CONVOY_SNAPSHOT_BUDGET", "Checkpoints", "SHARE",
   "of the time, for snapshots in memory; 0: none (0.02)"},
  {"resume-from", kValue, "CONVOY_RESUME_FROM", "Checkpoints", "STEP|DIR",
   "begin from this checkpoint, and delete none"},
  {"preempt-signal", kValue, "CONVOY_PREEMPT_SIGNAL", "Checkpoints", "LIST",
   "save and stop on these, as on SIGTERM"},

  {"server-num", kValue, "PADDLE_SERVER_NUM", "Parameter servers", "N", "servers on this node"},
  {"trainer-num worker-num", kValue, "PADDLE_TRAINER_NUM", "Parameter servers", "N",
   "trainers on this node"},
  {"servers", kValue, "PADDLE_SERVERS_ENDPOINTS", "Parameter servers", "LIST",
   "all servers, as HOST:PORT"},
  {"trainers workers", kValue, "PADDLE_TRAINERS_ENDPOINTS", "Parameter servers", "LIST",
   "all trainers, as HOST:PORT"},
  {"replay-limit-mb", kValue, "CONVOY_REPLAY_LIMIT_MB", "Parameter servers", "N",
   "of pushes that a trainer keeps for a lost server; 0: none (2000)"},
  {"run-mode", kValue, "PADDLE_RUN_MODE", "", "MODE", "collective or ps"},
  {"gloo-port http-port", kValue, "PADDLE_GLOO_PORT", "", "PORT",
   "of PADDLE_GLOO_HTTP_ENDPOINT (a free one; 6767 with --servers)"},
  {"with-gloo", kValue, "PADDLE_WITH_GLOO", "", "0|1|2", "the workers' PADDLE_WITH_GLOO (1)"},

  {"log-dir", kValue, "PET_LOG_DIR PADDLE_LOG_DIR", "Output", "DIR", "for the workers' logs (log)"},
  {"dashboard", kOptionalAddress, "CONVOY_DASHBOARD", "Output", "[ADDR]",
   "serve a live page and /metrics at PORT or HOST:PORT (127.0.0.1:29480)"},
  {"log-tensorboard", kValue, "", "Output", "DIR", "also write the logged numbers for TensorBoard"},
  {"local-ranks-filter", kValue, "PET_LOCAL_RANKS_FILTER", "Output", "LIST",
   "show only these local ranks on the console"},
  {"log-overwrite", kPaddleSwitch, "PADDLE_LOG_OVERWRITE", "", "", "start the logs afresh"},
  {"log-level", kValue, "PADDLE_LOG_LEVEL", "", "LEVEL", "of Convoy's own messages (info)"},
  {"redirects r", kValue, "PET_REDIRECTS", "", "STREAMS",
   "to files of their own, not the console: 1 stdout, 2 stderr, 3 both"},
  {"tee t", kValue, "PET_TEE", "", "STREAMS", "to files of their own and the console"},
  {"log-line-prefix-template", kValue,
   "PET_LOG_LINE_PREFIX_TEMPLATE TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE", "", "TEXT",
   "with ${rank}, ${local_rank}, ${role_name}, ${hostname}"},
  {"duplicate-stdout-filters", kValue, "PET_DUPLICATE_STDOUT_FILTERS", "", "LIST",
   "also write lines with these words to one file"},
  {"duplicate-stderr-filters", kValue, "PET_DUPLICATE_STDERR_FILTERS", "", "LIST",
   "the same for stderr"},
  {"event-log-handler", kValue, "PET_EVENT_LOG_HANDLER", "", "NAME", "null, or console for --log-level debug"},
  {"logs-specs", kValue, "", "", "default", "plug-ins are refused"},

  {"config", kValue, "", "General", "FILE", "these flags as TOML; the environment beats it"},
  {"dry-run", kSwitch, "", "General", "", "print each process and its variables, and start none"},
  {"help h", kSwitch, "", "General", "", "this text"},
  {"help-all", kSwitch, "", "General", "", "also the rarer flags of torchrun and Paddle"},
  {"print-completion", kValue, "", "", "SHELL", "a completion script for bash, zsh or tcsh"},

  {"monitor-interval", kIdle, "PET_MONITOR_INTERVAL", "", "SECONDS", "Convoy hears of an exit at once"},
  {"start-method", kIdle, "PET_START_METHOD", "", "METHOD", "workers are always started by exec"},
  {"enable-gpu-log", kIdle, "", "", "BOOL", "Convoy does not sample the GPUs' load"},
  {"scale", kIdle, "", "", "N", "it has none in Paddle either"},
  {"force", kIdle, "", "", "BOOL", "it has none in Paddle either"},

  {"auto-tuner-json", kRefused, "", "", "", "Paddle's search driver is Python code of its launcher"},
  {"heter-workers", kRefused, "", "", "", kNoHeter},
  {"heter-worker-num", kRefused, "", "", "", kNoHeter},
  {"heter-devices", kRefused, "", "", "", kNoHeter},
  {"coordinators", kRefused, "", "", "", kNoHeter},
  {"coordinator-num", kRefused, "", "", "", kNoHeter},
  {"cluster-topo-path", kRefused, "", "", "", kNoMapping},
  {"rank-mapping-path", kRefused, "", "", "", kNoMapping},
  {"enable-auto-mapping", kRefused, "", "", "", kNoMapping},
});
// clang-format on

std::string as_typed(const std::string& name) { return (name.size() == 1 ? "-" : "--") + name; }

}  // namespace

std::span<const Flag> all_flags() { return kFlags; }

const Flag& find_flag(std::string_view spelling, bool allow_prefix) {
  const std::string wanted = replace_all(std::string(spelling), "_", "-");
  // Paddle's --host keeps its abbreviations beside --hosts and --hostfile.
  if (allow_prefix && (wanted == "ho" || wanted == "hos")) return find_flag("host", false);
  std::set<const Flag*> beginning_so;
  std::vector<std::string> known;
  for (const Flag& flag : kFlags) {
    for (const auto& name : split(flag.names, ' ')) {
      if (name == wanted) return flag;
      if (name.starts_with(wanted)) beginning_so.insert(&flag);
      if (name.size() > 1) known.push_back(name);
    }
  }
  if (allow_prefix && beginning_so.size() == 1) return **beginning_so.begin();
  std::vector<std::string> guesses;
  guesses.reserve(beginning_so.size());
  for (const Flag* flag : beginning_so) guesses.push_back(as_typed(flag->name()));
  if (const auto near = closest(wanted, known); near && guesses.empty()) {
    guesses.push_back(as_typed(*near));
  }
  fail_invalid("there is no flag ", as_typed(std::string(spelling)), ". ",
               guesses.empty() || guesses.size() > 6
                   ? std::string("See `convoy run --help`")
                   : "Did you mean " + join(guesses, " or ") + '?');
}

bool looks_like_an_address(const std::string& word) {
  if (word.starts_with('-') || word.find('/') != std::string::npos) return false;
  return word == "localhost" || net::is_numeric(word) ||
         parse_integer(word.substr(word.rfind(':') + 1)).has_value() || word.starts_with('[');
}

std::vector<std::string> all_spellings() {
  std::vector<std::string> spellings;
  for (const Flag& flag : kFlags) {
    if (flag.kind == kRefused) continue;
    for (const auto& name : split(flag.names, ' ')) spellings.push_back(as_typed(name));
  }
  return spellings;
}

}  // namespace convoy::launch
