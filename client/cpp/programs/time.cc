// Prints the median microseconds of a step, for a run that observes 4 floats and has 2 actions.

#include <bellwire/bellwire.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdlib>
#include <iostream>
#include <vector>

constexpr int kWarmUp = 200;

int main(int argc, char** argv) try {
  const int count = argc == 5 ? std::atoi(argv[3]) : 0, steps = argc == 5 ? std::atoi(argv[4]) : 0;
  if (count < 1 || steps < 1 || !*argv[1] || !*argv[2]) {
    std::cerr << "give ADDRESS RUN AGENTS STEPS, with at least one agent and one step\n";
    return 2;
  }
  std::vector<float> observations(4 * count), rewards(count, 1);
  for (std::size_t i = 0; i < observations.size(); ++i) observations[i] = std::sin(i);
  const std::vector<bellwire::Kind> kinds(count, bellwire::Kind::kMid);

  auto agents = bellwire::Client(argv[1]).FindRun(argv[2]).OpenAgents();
  agents.Reset(count, observations);
  std::vector<double> times;
  for (int step = -kWarmUp; step < steps; ++step) {
    const auto start = std::chrono::steady_clock::now();
    agents.Step(kinds, observations, rewards).Vector<int>();
    const std::chrono::duration<double, std::micro> time = std::chrono::steady_clock::now() - start;
    if (step >= 0) times.push_back(time.count());
  }
  std::sort(times.begin(), times.end());
  std::cout << std::lround(times[times.size() / 2]) << '\n';
} catch (const bellwire::Error& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
