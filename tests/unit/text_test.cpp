// The launcher's readers and writers of text.

#include "launch/options/node_list.h"
#include "launch/output/screen.h"
#include "net/address.h"
#include "protocol/messages.h"
#include "protocol/process_spec.h"
#include "support.h"
#include "telemetry/cause.h"

namespace convoy::launch {
namespace {

TEST(NodeList, ExpandsAsSlurmDoes) {
  EXPECT_THAT(expand_node_list("a,gpu[08-10,15]"),
              ElementsAre("a", "gpu08", "gpu09", "gpu10", "gpu15"));
  EXPECT_THAT(expand_node_list("r[1-2]n[9-10].ib"),
              ElementsAre("r1n9.ib", "r1n10.ib", "r2n9.ib", "r2n10.ib"));
  EXPECT_THAT(expand_node_list(" 10.0.0.1, 10.0.0.2\n"), ElementsAre("10.0.0.1", "10.0.0.2"));
}

TEST(NodeList, RefusesWhatIsMalformedOrHuge) {
  for (const char* list : {"", "a,", "a,,b", "a[", "a]", "a[]", "a[2-1]", "a[1-]", "a[x]", "a b",
                           "a[1-999999999]", "[1-300][1-300]", "a[99999999999999999999]"}) {
    EXPECT_THAT(error_of([&] { expand_node_list(list); }), HasSubstr("node list")) << list;
  }
}

TEST(Endpoint, ReadsNamesAndBothKindsOfAddress) {
  EXPECT_EQ(net::parse_endpoint("etcd-0.local:2379"), (net::Endpoint{"etcd-0.local", 2379}));
  EXPECT_EQ(net::parse_endpoint("[::1]:80"), (net::Endpoint{"::1", 80}));
  EXPECT_EQ(net::parse_endpoint("::1", 5), (net::Endpoint{"::1", 5}));
  EXPECT_EQ(net::to_string({"::1", 80}), "[::1]:80");
  for (const char* text : {"host", ":80", "host:", "host:65536", "host:1:2", "[::1]80", "a/b:1"}) {
    EXPECT_THAT(error_of([&] { net::parse_endpoint(text); }), HasSubstr("is not HOST:PORT"))
        << text;
  }
}

TEST(Screen, KeepsLinesWholeWhenVoicesInterleave) {
  Screen screen(false);
  OutputStream a{"a: "};
  OutputStream b{"b: "};
  EXPECT_EQ(screen.take(a, "one\ntw"), "a: one\n");
  EXPECT_EQ(screen.take(b, "x\r\n"), "b: x\n");
  EXPECT_EQ(screen.take(a, "o\nend"), "a: two\n");
  EXPECT_EQ(screen.finish(a), "a: end\n");
}

TEST(Screen, ShowsAPromptAndGoesOnBehindIt) {
  Screen screen(true);
  OutputStream a{"a: "};
  OutputStream b{"b: "};
  screen.take(a, "(Pdb) ");
  EXPECT_EQ(screen.reveal(a), "a: (Pdb) ");
  EXPECT_EQ(screen.take(a, "42\n(Pdb) "), "42\n");
  EXPECT_EQ(screen.reveal(a), "a: (Pdb) ");
  EXPECT_EQ(screen.take(b, "x\n"), "\nb: x\n");
}

TEST(Screen, RedrawsABarOnATerminalAndLetsLinesPassAboveIt) {
  Screen screen(true);
  OutputStream bar{"a: "};
  OutputStream other{"b: "};
  screen.take(bar, "\r1%\r2%");
  EXPECT_EQ(screen.reveal(bar), "a: 2%");
  screen.take(bar, "\r3%");
  EXPECT_EQ(screen.reveal(bar), "\r\033[Ka: 3%");
  EXPECT_EQ(screen.take(other, "x\n"), "\r\033[Kb: x\n");
  EXPECT_EQ(screen.take(bar, "\r100%\n"), "a: 100%\n");
}

TEST(Screen, BreaksALineThatNeverEnds) {
  Screen screen(false);
  OutputStream source;
  EXPECT_EQ(screen.take(source, std::string(Screen::kMaxLine, 'x')).size(), Screen::kMaxLine + 1);
  EXPECT_TRUE(source.line.empty());
}

TEST(LastWords, AreTheLastTracebackOrElseTheLastLines) {
  EXPECT_EQ(telemetry::error_excerpt(
                "noise\n[rank1]: Traceback (most recent call last):\n  x\nKeyError\n"),
            "[rank1]: Traceback (most recent call last):\n  x\nKeyError");
  EXPECT_EQ(telemetry::error_excerpt("1%\r2%\n\nSegmentation fault"), "2%\nSegmentation fault");
}

TEST(LastWords, HaveNoCodesForATerminal) {
  EXPECT_EQ(telemetry::error_excerpt("noise\n\033[31mTraceback (most recent call last):\033[0m\n"
                                     "\033[1;35mKeyError\033(B\033[m: größe\n\033[A\033[?25h\n"),
            "Traceback (most recent call last):\nKeyError: größe");
  EXPECT_EQ(telemetry::error_excerpt("\033]8;;file:///a\033\\a.py\033]8;;\a:3"), "a.py:3");
  EXPECT_EQ(telemetry::error_excerpt("done\r\033[0m\ncut\033[3\noff\033"), "done\ncut\noff");
}

TEST(Protocol, AMessageKeepsTheEndOfALongTextAndSurvivesBadBytes) {
  const std::string bytes =
      protocol::encode(protocol::Failing{std::string(99999, 'a') + "\xff cause"});
  EXPECT_LT(bytes.size(), 9000);
  EXPECT_TRUE(
      std::get<protocol::Failing>(protocol::decode(bytes).value()).traceback.ends_with(" cause"));
  EXPECT_FALSE(protocol::decode(R"({"version":4,"type":"t","fields":{}})"));
  EXPECT_FALSE(protocol::decode(R"({"version":4,"type":"failing","fields":{}})"));
  const auto older = protocol::decode(R"({"version":1,"type":"t","fields":{}})");
  EXPECT_EQ(std::get<protocol::OtherVersion>(older.value()).version, 1);
}

TEST(Protocol, AProcessSpecCarriesAnyBytes) {
  const protocol::ProcessSpec spec{{"a", "\xff", ""}, {{"X", "=\xfe"}}, {3}};
  const protocol::ProcessSpec read = protocol::ProcessSpec::read(spec.write());
  EXPECT_EQ(std::tie(read.command, read.environment, read.cpus),
            std::tie(spec.command, spec.environment, spec.cpus));
}

}  // namespace
}  // namespace convoy::launch
