// A strategy from a file of TOML or JSON.

#include <nlohmann/json.hpp>
#include <set>

#define TOML_HEADER_ONLY 1
#define TOML_ENABLE_FORMATTERS 0
#include <toml++/toml.h>

#include "base/error.h"
#include "base/text_file.h"
#include "base/toml_keys.h"
#include "train/optim/settings/fields.h"

namespace convoy {
namespace {

constexpr int kMaxFileDepth = 8;

void check_depth(int depth) {
  if (depth > kMaxFileDepth) fail_invalid("it is nested more than ", kMaxFileDepth, " deep");
}

nlohmann::json json_of(const toml::node& node, int depth) {
  check_depth(depth);
  if (const auto* text = node.as_string()) return text->get();
  if (const auto* number = node.as_integer()) return number->get();
  if (const auto* flag = node.as_boolean()) return flag->get();
  if (const auto* list = node.as_array()) {
    nlohmann::json items = nlohmann::json::array();
    for (const toml::node& item : *list) items.push_back(json_of(item, depth + 1));
    return items;
  }
  if (const auto* table = node.as_table()) {
    nlohmann::json items = nlohmann::json::object();
    for (const auto& [key, item] : *table) items[std::string(key.str())] = json_of(item, depth + 1);
    return items;
  }
  const auto* real = node.as_floating_point();
  if (real == nullptr || !std::isfinite(real->get()))
    fail_invalid("line ", node.source().begin.line, " has a date, a time, or no finite number");
  return real->get();
}

nlohmann::json read_toml(const std::string& text) try {
  check_toml_key_depth(text);
  return json_of(toml::parse(text), 0);
} catch (const toml::parse_error& error) {
  fail_invalid("line ", error.source().begin.line, " is not TOML: ", error.description());
}

nlohmann::json read_json(const std::string& text) try {
  using Event = nlohmann::json::parse_event_t;
  std::vector<std::set<std::string>> keys;
  const auto watch = [&](int depth, Event event, const nlohmann::json& value) {
    check_depth(depth);
    if (event == Event::object_start) keys.emplace_back();
    if (event == Event::object_end) keys.pop_back();
    if (event == Event::key && !keys.back().insert(value.get<std::string>()).second)
      fail_invalid(value.dump(), " stands twice");
    return true;
  };
  return nlohmann::json::parse(text, watch, true, true);
} catch (const nlohmann::json::exception& error) {
  const std::string_view what = error.what();
  fail_invalid("it is not JSON: ", what.substr(what.find(' ') + 1));
}

}  // namespace

Strategy Strategy::from_file(const std::string& path) {
  const std::string text = read_text_file(path, "strategy file");
  const bool is_json = lower_case(path).ends_with(".json") || trim(text).starts_with('{');
  try {
    return train::parse_strategy((is_json ? read_json(text) : read_toml(text)).dump());
  } catch (const Error& error) {
    fail_invalid(path, ": ", error.what());
  }
}

}  // namespace convoy
