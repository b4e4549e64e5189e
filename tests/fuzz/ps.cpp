// What a parameter server reads from a client: the frames of a stream, and the requests in them.

#include <sys/socket.h>

#include <cstdlib>

#include "ps/caller.h"

using namespace convoy;
using namespace convoy::ps;

namespace {

void check_stream(std::string_view bytes) {
  std::array<int, 2> ends{};
  if (::socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends.data()) != 0) return;
  const Fd own(ends[0]);
  const Fd peer(ends[1]);
  net::Framing client(net::Framing::Side::kClient, "", 0);
  write_all(peer.get(), concat(client.take_output(), std::string(4, '\0'), bytes.substr(0, 4096)));
  ::shutdown(peer.get(), SHUT_WR);
  net::Stream stream(own.get(), net::Framing::Side::kServer, "", TimePoint::max());
  for (net::Frame frame; frame.size() <= 64;) stream.receive(frame, 64, TimePoint::max());
  std::abort();
}

/// A valid request of each kind, since random bytes are too far from one.
void write_request(Op op, std::int64_t sequence, net::Frame& frame) {
  std::vector<Key> keys{1, -2, 3};
  std::ranges::sort(keys, {}, stripe_of);
  frame.resize(0);
  Writer out = Writer(frame).integer(op).integer(sequence);
  if (op == Op::kHello) {
    for (const int field : {int{kProtocolVersion}, 42, 0, 1, 0, 1, 0, 0, 0, 0}) out.integer(field);
  } else if (op == Op::kDeclare) {
    out.text(Spec("t", 2, 0, {.optimizer = "adam", .admit_count = sequence == 1 ? 1 : 2}).encode())
        .integer(false);
  } else if (op == Op::kPull) {
    out.text("t").integer(Columns::kWeights).integer(true).array<Key>(keys);
  } else if (op == Op::kPush) {
    out.integer(Change::kGradient).integer(Pace::kRound).integer(0).real(1).real(1);
    out.text("t").integer(0);
    out.array<Key>(keys).array<float>(std::vector<float>(6, 1));
  } else if (op == Op::kShrink) {
    out.text("t").integer(1).integer(1).real(0.5);
  } else if (op == Op::kBeginSave || op == Op::kRestore) {
    out.text("stamp").text("");
  } else if (op == Op::kWriteSave) {
    out.text("directory").text(checkpoint::Id().name()).text("stamp").integer(0).integer(1);
  } else if (op == Op::kBeginEpoch) {
    out.integer(0).integer(1);
  } else if (op == Op::kStage) {
    out.text("directory").text("stamp").integer(false).text(checkpoint::Id().name());
  } else if (op == Op::kDescribe || op == Op::kResumes || op == Op::kBarrier) {
    out.text("t");
  }
}

std::string contents_of(Service& service) {
  std::string all;
  service.registry().inspect("t", [&](const Table& table) {
    all = concat(table.spec().encode(), table.steps.load(), ' ', table.candidates.size());
    for (std::size_t row = 0; row < table.rows.size(); ++row) {
      all.append(reinterpret_cast<char*>(&head_of(table.rows.at(row))),
                 sizeof(RowHead) + table.spec().width() * sizeof(float));
    }
  });
  return all;
}

/// Answers one request, as a connection's thread would.
net::Frame answer(Caller& caller, net::Frame request) {
  struct Call : net::Call {
    void respond(Duration /*patience*/) override { answered.set_value(); }
    void after(Duration /*delay*/, std::function<void()> action) override { action(); }
    std::promise<void> answered;
  };
  const auto call = std::make_shared<Call>();
  call->request = std::move(request);
  std::future<void> answered = call->answered.get_future();
  caller.answer(call);
  answered.wait();
  return std::move(call->reply);
}

/// The input is a row of edits: a kind of request, a place in it, a length, and that many bytes.
void check_requests(std::string_view bytes) {
  // One for all inputs: mapping a table's memory takes longer than all the rest.
  static Service service(
      {.memory_limit = 1 << 12, .open = [](const auto&) -> checkpoint::Directory {
         fail_invalid("there is no storage here");
       }});
  static std::int64_t sequence = 0;
  Caller caller(service);
  for (const Op op : {Op::kHello, Op::kDeclare}) {
    net::Frame request;
    write_request(op, op == Op::kHello ? 0 : ++sequence, request);
    answer(caller, std::move(request));
  }
  while (bytes.size() >= 3) {
    const auto byte = [&](int index) { return static_cast<unsigned char>(bytes[index]); };
    net::Frame request;
    write_request(static_cast<Op>(byte(0) % (static_cast<int>(Op::kGoodbye) + 1)), ++sequence,
                  request);
    // The sequence number stays, or a large one would make all later requests out of date.
    const std::size_t at = std::min<std::size_t>(16 + byte(1), request.size());
    const std::string_view edit = bytes.substr(3, byte(2) % 32);
    request.resize(byte(2) > 223 ? at + edit.size() : std::max(request.size(), at + edit.size()));
    std::copy(edit.begin(), edit.end(), request.data() + at);
    bytes.remove_prefix(3 + edit.size());

    const std::string before = contents_of(service);
    const net::Frame reply = answer(caller, std::move(request));
    if (Reader(reply).integer() != kSucceeded && contents_of(service) != before) std::abort();
    // A save that nobody writes would hold up the next request.
    service.registry().expire_unwritten_save();
    service.registry().push_delay();
    service.tick();
  }
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) try {
  if (size == 0) return 0;
  const std::string_view bytes(reinterpret_cast<const char*>(data) + 1, size - 1);
  if (data[0] % 8 > 1) check_requests(bytes);
  if (data[0] % 8 == 1) check_stream(bytes);
  if (data[0] % 8 == 0) {
    net::Frame frame;
    frame.resize(bytes.size());
    std::copy(bytes.begin(), bytes.end(), frame.data());
    if (bytes.size() >= 8) read_reply(frame, "a server").array<float>();
  }
  return 0;
} catch (const Error&) {
  return 0;
}
