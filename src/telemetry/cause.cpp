#include "telemetry/cause.h"

#include <algorithm>
#include <array>
#include <span>
#include <vector>

#include "base/text.h"

namespace convoy::telemetry {
namespace {

constexpr std::size_t kPlainLines = 15;
constexpr std::size_t kTracebackLines = 60;
constexpr std::size_t kLineBytes = 500;

/// The length of the escape sequence with which `text` begins, or of what there is of it.
std::size_t escape_length(std::string_view text) {
  const char kind = text.size() > 1 ? text[1] : '\0';
  std::size_t at = 1;
  if (kind == ']') {  // A link or a title. It ends at a bell, or at the sequence ESC backslash.
    at = std::min(text.find_first_of("\a\033", 2), text.size());
    return text.substr(at).starts_with('\a') ? at + 1 : at;
  }
  const auto is_up_to = [&](char last) {
    return at < text.size() && text[at] >= ' ' && text[at] <= last;
  };
  if (kind == '[') ++at;
  while (is_up_to(kind == '[' ? '?' : '/')) ++at;  // Its parameters, before one final character.
  return is_up_to('~') ? at + 1 : at;
}

std::string without_escapes(std::string_view line) {
  std::string plain;
  for (auto at = line.find('\033'); at != std::string_view::npos; at = line.find('\033')) {
    plain += line.substr(0, at);
    line.remove_prefix(at + escape_length(line.substr(at)));
  }
  return plain += line;
}

/// The text of the lines as a terminal would leave them: a carriage return starts its line afresh,
/// and the codes for colours and the cursor do not show.
std::vector<std::string> visible_lines(std::string_view output) {
  std::vector<std::string> lines;
  while (!output.empty()) {
    const std::size_t end = std::min(output.find('\n'), output.size());
    const std::string plain = without_escapes(output.substr(0, end));
    std::string_view line = plain;
    output.remove_prefix(std::min(end + 1, output.size()));
    while (line.ends_with('\r')) line.remove_suffix(1);
    line.remove_prefix(line.rfind('\r') + 1);
    if (!trim(line).empty()) lines.emplace_back(line.substr(0, kLineBytes));
  }
  return lines;
}

}  // namespace

bool blames_a_peer(std::string_view error_excerpt) {
  // Convoy's own, Gloo's, the TCP store's and NCCL's.
  static constexpr std::array kPhrases{"lost a peer",
                                       "Connection closed by peer",
                                       "Connection reset by peer",
                                       "Connection was likely closed",
                                       "DistNetworkError",
                                       "remote process exited"};
  const auto mentions = [&](const char* phrase) {
    return error_excerpt.find(phrase) != std::string_view::npos;
  };
  return std::ranges::any_of(kPhrases, mentions) || (mentions("gloo") && mentions("Broken pipe"));
}

std::string error_excerpt(std::string_view output) {
  const std::vector<std::string> lines = visible_lines(output);
  std::size_t keep = std::min(lines.size(), kPlainLines);
  for (std::size_t back = 1; back <= std::min(lines.size(), kTracebackLines); ++back) {
    if (lines[lines.size() - back].ends_with("Traceback (most recent call last):")) {
      keep = back;
      break;
    }
  }
  return join(std::span(lines).last(keep), "\n");
}

}  // namespace convoy::telemetry
