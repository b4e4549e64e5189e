#pragma once

#include <functional>
#include <string>
#include <string_view>

namespace convoy::launch {

/// One stream of one worker, on its way to a Screen.
struct OutputStream {
  std::string tag;
  std::function<void(std::string_view)> on_line;  ///< Optional; called with each whole line.
  std::string line;                               ///< Begun, and not yet ended.
  bool is_bar = false;                            ///< It has been redrawn with carriage returns.
  bool has_update = false;
};

/// Interleaves the lines of many OutputStreams for one console, as pure code. Its methods return
/// the bytes to write. Every line is whole and tagged; only the last on the screen may be
/// unfinished.
class Screen {
 public:
  /// A longer line is broken.
  static constexpr std::size_t kMaxLine = std::size_t{1} << 20;

  explicit Screen(bool is_terminal) : is_terminal_(is_terminal) {}

  /// Lays out the lines that `bytes` complete. The rest waits in `source`.
  std::string take(OutputStream& source, std::string_view bytes);

  /// Shows the stream's unfinished line, such as a prompt or a progress bar, if it has changed.
  std::string reveal(OutputStream& source);

  /// Ends the stream's last line. The stream may then be destroyed.
  std::string finish(OutputStream& source);

  /// The launcher's own lines.
  std::string announce(std::string_view text);

  [[nodiscard]] bool is_terminal() const { return is_terminal_; }

 private:
  void draw(const OutputStream& source, std::string_view text, std::string& out);
  void end_line(OutputStream& source, std::string_view text, std::string& out);
  void clear_the_way(std::string& out);

  bool is_terminal_;
  const OutputStream* open_ = nullptr;  ///< Whose line the cursor stands in.
  std::string shown_;
};

}  // namespace convoy::launch
