#pragma once

// The files of this folder, as the build has embedded them.

#include <string_view>

namespace convoy::report {

/// With the marks {{style}}, {{data}} and {{script}}, in that order.
extern const std::string_view kPageHtml;
extern const std::string_view kPageStyle;
extern const std::string_view kPageScript;

}  // namespace convoy::report
