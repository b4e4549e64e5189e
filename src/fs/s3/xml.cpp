#include "fs/s3/xml.h"

#include <boost/property_tree/ptree.hpp>
#include <boost/property_tree/xml_parser.hpp>
#include <sstream>

#include "base/text.h"

namespace convoy::fs {
namespace {

namespace tree = boost::property_tree;

XmlElement convert(const tree::ptree::value_type& node) {
  XmlElement element{node.first, node.second.data(), {}};
  for (const auto& child : node.second) element.children.push_back(convert(child));
  return element;
}

}  // namespace

std::string XmlElement::operator[](std::string_view child) const {
  for (const XmlElement& element : children) {
    if (element.name == child) return element.text;
  }
  return "";
}

XmlElement parse_xml(const std::string& text) {
  std::istringstream stream(text);
  tree::ptree document;
  try {
    tree::read_xml(stream, document, tree::xml_parser::no_comments);
  } catch (const tree::xml_parser_error&) {
    return {};
  }
  return document.empty() ? XmlElement() : convert(document.front());
}

std::string xml_element(std::string_view name, std::string text) {
  for (const char special : std::string_view("&<>\r\n")) {
    text = replace_all(std::move(text), {&special, 1}, concat("&#", int{special}, ';'));
  }
  return concat('<', name, '>', text, "</", name, '>');
}

}  // namespace convoy::fs
