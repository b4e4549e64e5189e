// A program without torch that pushes to the servers named in its arguments, and prints the row.

#include <convoy/ps_client.h>

#include <array>
#include <iostream>

int main(int argc, char** argv) try {
  const convoy::ps::Client client({.servers = {argv + 1, argv + argc}});
  client.create_table("plain", 2, {.lr = 0.5, .init_range = 0});
  const std::array<std::int64_t, 1> keys{42};
  std::array<float, 2> row{2, -4};
  client.push("plain", keys, row);
  client.pull("plain", keys, row);
  std::cout << row[0] << ' ' << row[1] << '\n';
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
