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

std::string Screen::take(Voice& voice, std::string_view bytes) {
  std::string out;
  out.reserve(bytes.size() + bytes.size() / 4);
  for (auto end = bytes.find('\n'); end != std::string_view::npos; end = bytes.find('\n')) {
    const std::string_view piece = bytes.substr(0, end);
    end_line(voice, voice.line.empty() ? piece : std::string_view(voice.line += piece), out);
    bytes.remove_prefix(end + 1);
  }
  if (bytes.empty()) return out;
  voice.line += bytes;
  voice.has_news = true;
  if (bytes.find('\r') != std::string_view::npos) voice.is_bar = true;
  if (voice.is_bar) voice.line.erase(0, overdrawn(voice.line));
  if (voice.line.size() >= kMaxLine) end_line(voice, voice.line, out);
  return out;
}

void Screen::end_line(Voice& voice, std::string_view text, std::string& out) {
  text = without_trailing_returns(text.substr(overdrawn(text)));
  draw(voice, text, out);
  out += '\n';
  open_ = nullptr;
  if (voice.on_line) voice.on_line(text);
  voice.line.clear();
  voice.is_bar = voice.has_news = false;
}

void Screen::draw(const Voice& voice, std::string_view text, std::string& out) {
  if (open_ == &voice && text.starts_with(shown_)) {
    out += text.substr(shown_.size());
    return;
  }
  clear_the_way(out);
  out += voice.tag;
  out += text;
}

/// On a terminal a bar gives way, and is drawn again at its next change. Anything else stays.
void Screen::clear_the_way(std::string& out) {
  if (const Voice* open = std::exchange(open_, nullptr)) {
    out += is_terminal_ && open->is_bar ? kWipeLine : "\n";
  }
}

std::string Screen::reveal(Voice& voice) {
  std::string out;
  const std::string_view text = without_trailing_returns(voice.line);
  if (!std::exchange(voice.has_news, false) || text.empty()) return out;
  draw(voice, text, out);
  open_ = &voice;
  shown_ = text;
  return out;
}

std::string Screen::finish(Voice& voice) {
  std::string out;
  if (!without_trailing_returns(voice.line).empty()) end_line(voice, voice.line, out);
  if (open_ == &voice) clear_the_way(out);
  return out;
}

std::string Screen::announce(std::string_view text) {
  std::string out;
  clear_the_way(out);
  out += text;
  return out += '\n';
}

}  // namespace convoy::launch
