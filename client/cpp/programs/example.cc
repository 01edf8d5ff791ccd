// Teaches a fleet of boats to hold their station against currents that differ from boat to boat.

#include <bellwire/bellwire.h>

#include <cmath>
#include <ctime>
#include <iostream>
#include <random>
#include <vector>

using bellwire::Kind;

constexpr int kLength = 20;
// Drifting earns about 6 of at most 20.
constexpr double kTarget = 15;

// Each boat sees its offset from the station and its current, and sets a throttle from -1 to 1.
struct Fleet {
  explicit Fleet(std::size_t boats) : observations(2 * boats), rewards(boats) {}

  void Scatter() {
    std::uniform_real_distribution<float> anywhere(-1, 1);
    for (float& number : observations) number = anywhere(random);
  }

  void Sail(const std::vector<float>& throttles) {
    for (std::size_t boat = 0; boat < rewards.size(); ++boat) {
      float &offset = observations[2 * boat], current = observations[2 * boat + 1];
      offset += 0.3f * throttles[boat] + 0.15f * current;
      rewards[boat] = std::exp(-2 * std::abs(offset));
    }
  }

  std::vector<float> observations, rewards;
  std::mt19937 random;
};

bellwire::Run Train(const bellwire::Client& client, const std::string& name) {
  bellwire::Settings settings;
  settings.set_gamma(0.9);
  auto run = client.CreateRun(name, bellwire::Box({2}), bellwire::Box({1}, {-1}, {1}), settings);
  auto agents = run.OpenAgents();
  const std::size_t boats = 32;
  Fleet fleet(boats);
  for (int voyage = 0; voyage < 500 && run.Info().mean_return() < kTarget; ++voyage) {
    fleet.Scatter();
    auto throttles = agents.Reset(boats, fleet.observations);
    for (int step = 1; step <= kLength; ++step) {
      fleet.Sail(throttles.Vector<float>());
      const std::vector<Kind> kinds(boats, step < kLength ? Kind::kMid : Kind::kTruncated);
      throttles = agents.Step(kinds, fleet.observations, fleet.rewards);
    }
  }
  return run;
}

// A skipper's log of two steps in still water, with the log-density of a throttle drawn evenly from -1 to 1.
bellwire::Trajectories SkippersLog() {
  bellwire::Trajectories log;
  log.lengths = 2;
  log.endings = {Kind::kTruncated};
  log.observations = {0.3, 0, 0.15, 0, 0, 0};
  log.actions = {-0.5, -0.5};
  log.rewards = {std::exp(-0.3), 1};
  log.log_probs = {std::log(0.5), std::log(0.5)};
  return log;
}

int main(int argc, char** argv) try {
  const bellwire::Client client(argc > 1 ? argv[1] : "127.0.0.1:50057");
  const auto run = Train(client, argc > 2 ? argv[2] : "boats-" + std::to_string(std::time(nullptr)));
  const auto info = run.Info();
  std::cout << "mean return " << info.mean_return() << " after " << info.steps() << " steps\n";
  std::cout << "sent a trajectory of " << run.Send(SkippersLog()) << " steps\n";
  std::cout << "a boat on station is worth " << run.GetValues({0, 0}).v.Scalar() << '\n';
  if (info.mean_return() >= kTarget) return 0;
  std::cerr << "the mean return fell short of " << kTarget << '\n';
  return 1;
} catch (const bellwire::Error& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
