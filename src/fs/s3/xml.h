#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace convoy::fs {

struct XmlElement {
  std::string name;
  std::string text;
  std::vector<XmlElement> children;

  /// The text of the first child of that name. Empty if there is none.
  [[nodiscard]] std::string operator[](std::string_view child) const;
};

/// The root element. It has no name if `text` is not XML.
XmlElement parse_xml(const std::string& text);

/// <name>text</name>, with the text escaped.
std::string xml_element(std::string_view name, std::string text);

}  // namespace convoy::fs
