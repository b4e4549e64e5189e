#include "launch/output/screen.h"

#include <utility>

namespace convoy::launch {
namespace {

constexpr std::string_view kWipeLine = "\r\033[K";

std::string_view without_trailing_returns(std::string_view text) {
  while (text.ends_with('\r')) text.remove_suffix(1);
  return text;
}

/// How many bytes of a line a later carriage return has drawn over.
std::size_t overdrawn(std::string_view line) {
  line = without_trailing_returns(line);
  return line.find('\r') == std::string_view::npos ? 0 : line.rfind('\r') + 1;
}

}  // namespace

std::string Screen::take(OutputStream& source, std::string_view bytes) {
  std::string out;
  out.reserve(bytes.size() + bytes.size() / 4);
  for (auto end = bytes.find('\n'); end != std::string_view::npos; end = bytes.find('\n')) {
    const std::string_view piece = bytes.substr(0, end);
    end_line(source, source.line.empty() ? piece : std::string_view(source.line += piece), out);
    bytes.remove_prefix(end + 1);
  }
  if (bytes.empty()) return out;
  source.line += bytes;
  source.has_update = true;
  if (bytes.find('\r') != std::string_view::npos) source.is_bar = true;
  if (source.is_bar) source.line.erase(0, overdrawn(source.line));
  if (source.line.size() >= kMaxLine) end_line(source, source.line, out);
  return out;
}

void Screen::end_line(OutputStream& source, std::string_view text, std::string& out) {
  text = without_trailing_returns(text.substr(overdrawn(text)));
  draw(source, text, out);
  out += '\n';
  open_ = nullptr;
  if (source.on_line) source.on_line(text);
  source.line.clear();
  source.is_bar = source.has_update = false;
}

void Screen::draw(const OutputStream& source, std::string_view text, std::string& out) {
  if (open_ == &source && text.starts_with(shown_)) {
    out += text.substr(shown_.size());
    return;
  }
  clear_the_way(out);
  out += source.tag;
  out += text;
}

/// On a terminal, a progress bar is erased and redrawn at its next change. Other lines stay.
void Screen::clear_the_way(std::string& out) {
  if (const OutputStream* open = std::exchange(open_, nullptr)) {
    out += is_terminal_ && open->is_bar ? kWipeLine : "\n";
  }
}

std::string Screen::reveal(OutputStream& source) {
  std::string out;
  const std::string_view text = without_trailing_returns(source.line);
  if (!std::exchange(source.has_update, false) || text.empty()) return out;
  draw(source, text, out);
  open_ = &source;
  shown_ = text;
  return out;
}

std::string Screen::finish(OutputStream& source) {
  std::string out;
  if (!without_trailing_returns(source.line).empty()) end_line(source, source.line, out);
  if (open_ == &source) clear_the_way(out);
  return out;
}

std::string Screen::announce(std::string_view text) {
  std::string out;
  clear_the_way(out);
  out += text;
  return out += '\n';
}

}  // namespace convoy::launch
