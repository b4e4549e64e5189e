#include "train/optim/settings/fields.h"

#include <cmath>
#include <set>
#include <variant>

#include "base/error.h"
#include "base/json.h"
#include "train/optim/settings/paddle_names.h"

namespace convoy::train {
namespace {

using nlohmann::json;

/// What a number, a word or each item of a list may be.
struct Range {
  const char* text = "";
  bool (*holds)(const json&) = [](const json&) { return true; };
};

constexpr Range kFromZero{"0 or more", [](const json& v) { return v >= 0; }};
constexpr Range kFromOne{"1 or more", [](const json& v) { return v >= 1; }};
constexpr Range kAboveZero{"above 0", [](const json& v) { return v > 0; }};
constexpr Range kAboveOne{"above 1", [](const json& v) { return v > 1; }};
constexpr Range kFraction{"above 0 and below 1", [](const json& v) { return v > 0 && v < 1; }};
constexpr Range kShare{"at least 0 and below 1", [](const json& v) { return v >= 0 && v < 1; }};
constexpr Range kScale{"between 1e-30 and 1e30",
                       [](const json& v) { return v >= 1e-30 && v <= 1e30; }};
constexpr Range kStage{"1 (for the others, use FSDP)", [](const json& v) { return v == 1; }};
constexpr Range kName{"a name", [](const json& v) { return v != json(""); }};
constexpr Range kHalf{R"("float16" or "bfloat16")",
                      [](const json& v) { return v == "float16" || v == "bfloat16"; }};
constexpr Range kHalfOrAuto{R"("float16", "bfloat16" or "auto")",
                            [](const json& v) { return v == "auto" || kHalf.holds(v); }};

struct Field {
  std::string name;
  std::variant<bool*, std::int64_t*, double*, std::string*, std::vector<std::string>*,
               std::vector<double>*>
      place;
  Range range;

  [[nodiscard]] json value() const {
    return std::visit([](const auto* held) { return json(*held); }, place);
  }
};

std::vector<Field> fields_of(Strategy& s) {
#define CONVOY_FIELD(path, ...) \
  Field { #path, &s.path, __VA_ARGS__ }
  return {CONVOY_FIELD(amp, {}),
          CONVOY_FIELD(amp_configs.dtype, kHalfOrAuto),
          CONVOY_FIELD(amp_configs.init_loss_scaling, kScale),
          CONVOY_FIELD(amp_configs.use_dynamic_loss_scaling, {}),
          CONVOY_FIELD(amp_configs.incr_every_n_steps, kFromOne),
          CONVOY_FIELD(amp_configs.decr_every_n_nan_or_inf, kFromOne),
          CONVOY_FIELD(amp_configs.incr_ratio, kAboveOne),
          CONVOY_FIELD(amp_configs.decr_ratio, kFraction),
          CONVOY_FIELD(amp_configs.use_loss_scaling, {}),
          CONVOY_FIELD(recompute, {}),
          CONVOY_FIELD(recompute_configs.checkpoints, kName),
          CONVOY_FIELD(gradient_merge, {}),
          CONVOY_FIELD(gradient_merge_configs.k_steps, kFromOne),
          CONVOY_FIELD(gradient_merge_configs.avg, {}),
          CONVOY_FIELD(sharding, {}),
          CONVOY_FIELD(sharding_configs.stage, kStage),
          CONVOY_FIELD(sharding_configs.sharding_degree, kFromZero),
          CONVOY_FIELD(localsgd, {}),
          CONVOY_FIELD(localsgd_configs.k_steps, kFromOne),
          CONVOY_FIELD(localsgd_configs.begin_step, kFromZero),
          CONVOY_FIELD(adaptive_localsgd, {}),
          CONVOY_FIELD(adaptive_localsgd_configs.init_k_steps, kFromOne),
          CONVOY_FIELD(adaptive_localsgd_configs.begin_step, kFromZero),
          CONVOY_FIELD(fp16_allreduce, {}),
          CONVOY_FIELD(fp16_allreduce_configs.dtype, kHalf),
          CONVOY_FIELD(dgc, {}),
          CONVOY_FIELD(dgc_configs.rampup_begin_step, kFromZero),
          CONVOY_FIELD(dgc_configs.rampup_step, kFromOne),
          CONVOY_FIELD(dgc_configs.sparsity, kShare),
          CONVOY_FIELD(lars, {}),
          CONVOY_FIELD(lars_configs.lars_coeff, kAboveZero),
          CONVOY_FIELD(lars_configs.lars_weight_decay, kFromZero),
          CONVOY_FIELD(lars_configs.epsilon, kFromZero),
          CONVOY_FIELD(lars_configs.exclude_from_weight_decay, kName),
          CONVOY_FIELD(lamb, {}),
          CONVOY_FIELD(lamb_configs.lamb_weight_decay, kFromZero),
          CONVOY_FIELD(lamb_configs.exclude_from_weight_decay, kName),
          CONVOY_FIELD(sync_batch_norm, {})};
#undef CONVOY_FIELD
}

std::string shown(const json& value) {
  // Python sends what JSON cannot hold as a description.
  if (value.is_object() && value.contains("python")) return value["python"].dump();
  return json_text(value);
}

template <typename T>
void read_value(T& target, const json& value, const std::string& name) {
  const auto require = [&](bool fits, const char* kind) {
    if (!fits) fail_invalid(name, " must be ", kind, ", not ", shown(value));
  };
  if constexpr (std::is_same_v<T, bool>) {
    require(value.is_boolean(), "true or false");
    target = value.get<bool>();
  } else if constexpr (std::is_same_v<T, std::string>) {
    require(value.is_string(), "a string");
    target = value.get<std::string>();
  } else if constexpr (std::is_same_v<T, double>) {
    require(value.is_number() && std::isfinite(value.get<double>()), "a finite number");
    target = value.get<double>();
  } else if constexpr (std::is_integral_v<T>) {
    const double number = value.is_number() ? value.get<double>() : 0.5;
    require(number == std::floor(number), "a whole number");
    require(std::abs(number) <= 1e15, "at most 1e15");
    target = static_cast<T>(number);
  } else {
    require(value.is_array(), "a list");
    target.clear();
    for (const json& item : value) read_value(target.emplace_back(), item, "each of " + name);
  }
}

/// The names in `strategy`'s fields and Paddle's others, and the "*_configs" among their parts.
std::vector<std::string> known_names() {
  Strategy strategy;
  std::set<std::string> names;
  for (const Field& field : fields_of(strategy)) names.insert(field.name);
  for (const auto& [older, name] : older_names()) names.insert(older);
  for (const auto& [name, value] : unused_defaults()) names.insert(name);
  for (const std::string& name : std::set(names)) names.insert(name.substr(0, name.find('.')));
  return {names.begin(), names.end()};
}

void check_known(const std::string& name) {
  static const std::vector<std::string> known = known_names();
  if (std::ranges::count(known, name) > 0) return;
  const std::string table = name.substr(0, name.find('.') + 1);
  std::vector<std::string> siblings;
  std::optional<std::string> elsewhere;
  for (const std::string& other : known) {
    if (other.substr(0, other.find('.') + 1) == table)
      siblings.push_back(other.substr(table.size()));
    const std::string key = name.substr(table.size());
    if (!elsewhere && (other == key || other.ends_with('.' + key))) elsewhere = other;
  }
  const std::optional<std::string> near = closest(lower_case(name.substr(table.size())), siblings);
  fail_invalid("a strategy has no '", name, "'. ",
               elsewhere ? concat("Did you mean '", *elsewhere, "'?")
               : near    ? concat("Did you mean '", table, *near, "'?")
                         : concat("There are: ", join(siblings, ", ")));
}

/// Maps each given field's present name to the name that the user wrote, and its value.
std::map<std::string, std::pair<std::string, json>> flatten(const json& root) {
  std::map<std::string, std::pair<std::string, json>> flat;
  const auto add = [&](const std::string& name, const json& value) {
    check_known(name);
    const auto older = older_names().find(name);
    const auto [entry, is_new] =
        flat.try_emplace(older == older_names().end() ? name : older->second, name, value);
    if (!is_new && entry->second.second != value)
      fail_invalid(entry->second.first, " and ", name, " are the same setting, but they differ");
  };
  for (const auto& item : root.items()) {
    const json& value = item.value();
    check_known(item.key());
    if (!item.key().ends_with("_configs")) {
      add(item.key(), value);
    } else if (value.is_object() && !value.contains("python")) {
      for (const auto& inner : value.items()) add(item.key() + '.' + inner.key(), inner.value());
    } else {
      fail_invalid(item.key(), " must be a table of settings, not ", shown(value));
    }
  }
  return flat;
}

}  // namespace

Strategy parse_strategy(const std::string& text) {
  const json root = json::parse(text);
  if (!root.is_object()) fail_invalid("a strategy must be a table of settings, not ", shown(root));
  auto given = flatten(root);
  Strategy strategy;
  for (const Field& field : fields_of(strategy)) {
    const auto entry = given.extract(field.name);
    if (!entry) continue;
    std::visit(
        [&](auto* place) { read_value(*place, entry.mapped().second, entry.mapped().first); },
        field.place);
  }
  std::map<std::string, std::string> unused;
  for (const auto& [name, entry] : given) {
    if (entry.second != json::parse(unused_defaults().at(name))) unused[name] = shown(entry.second);
  }
  apply_unused(unused, strategy);
  check_ranges(strategy);
  return strategy;
}

std::string strategy_json(const Strategy& strategy) {
  json root;
  for (const auto& [name, value] : strategy_values(strategy))
    root[json::json_pointer('/' + replace_all(name, ".", "/"))] = json::parse(value);
  return root.dump();
}

std::map<std::string, std::string> strategy_values(const Strategy& strategy) {
  Strategy copy = strategy;
  std::map<std::string, std::string> values;
  for (const Field& field : fields_of(copy)) values[field.name] = shown(field.value());
  return values;
}

void check_ranges(const Strategy& strategy) {
  Strategy copy = strategy;
  for (const Field& field : fields_of(copy)) {
    const json value = field.value();
    for (const json& item : value) {  // Iterating over a scalar yields the scalar itself.
      const bool is_finite = !item.is_number() || std::isfinite(item.get<double>());
      if (is_finite && field.range.holds(item)) continue;
      fail_invalid(value.is_array() ? "each of " : "", field.name, " must be ", field.range.text,
                   ", not ", is_finite ? shown(item) : std::to_string(item.get<double>()));
    }
  }
  if (strategy.dgc_configs.sparsity.empty())
    fail_invalid("dgc_configs.sparsity must list at least one number");
}

void check_strategy_key(const std::string& name) {
  if (name.find('.') != std::string::npos) fail_invalid("a strategy has no '", name, '\'');
  check_known(name);
}

}  // namespace convoy::train
