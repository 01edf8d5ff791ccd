// Does what each line of stdin says, and answers with a line. tests/clients describes the commands.

#include <bellwire/bellwire.h>
#include <bellwire/connection.h>

#include <iostream>
#include <optional>
#include <sstream>

using namespace bellwire;

std::string Show(const Tensor& tensor) {
  std::ostringstream text;
  text.precision(17);
  for (double number : tensor.Vector()) text << (text.tellp() ? "," : "") << number;
  return text.str();
}

std::string ShowAction(const Tensor& action) {
  return Show(action["move"]) + ' ' + Show(action["hands"][0]) + ' ' + Show(action["hands"][1]);
}

std::string Nested(const Client& client, const std::string& name) {
  Settings settings;
  settings.set_gamma(0);
  settings.set_seed((uint64_t{1} << 62) + 1);
  const Space seen =
      Dict({{"place", Box({2}, {-1}, {1})}, {"bag", Tuple({Discrete(3, 1), MultiBinary({2})})}});
  const Space done =
      Dict({{"move", Discrete(3, -1)}, {"hands", Tuple({MultiDiscrete({2, 3}), MultiBinary({1})})}});
  const Run run = client.CreateRun(name, seen, done, settings);

  Extras two;
  two.agent_ids = {7, 9};
  two.masks = Tensor::Dict({{"move", std::vector<bool>{true, false, false, false, false, true}},
                            {"hands", Tensor::Tuple({{0, 1, 0, 0, 1, 1, 0, 0, 1, 0}, {0, 1, 1, 0}})}});
  const Tensor observations = Tensor::Dict({{"place", std::vector<float>{0, 0.5, 1, -1}},
                                            {"bag", Tensor::Tuple({std::array{1, 3}, {0, 1, 1, 1}})}});
  Extras one;
  one.masks = Tensor::Dict({{"move", {0, 1, 0}}, {"hands", Tensor::Tuple({{1, 0, 0, 0, 1}, {0, 1}})}});
  const Tensor observation = Tensor::Dict({{"place", {0, 0}}, {"bag", Tensor::Tuple({2, {1, 0}})}});
  return ShowAction(run.OpenAgents().Reset(2, observations, two)) + " | " +
         ShowAction(run.OpenAgent().Reset(observation, one)) + " | " +
         Show(run.GetPolicy(observations, {two.masks}).probs["move"]);
}

std::string Upload(const Run& run) {
  Trajectories trajectory;
  trajectory.lengths = 2;
  trajectory.endings = {Kind::kTerminated};
  trajectory.observations = {0, 0, 1, 1, 2, 2};
  trajectory.actions = {0, 1};
  trajectory.rewards = {3, 4};
  Transitions transition;
  transition.observations = {0, 0};
  transition.actions = 1;
  transition.next_observations = {1, 1};
  transition.rewards = 5;
  transition.terminated = false;
  const uint64_t first = run.Send(trajectory);
  return std::to_string(first) + ' ' + std::to_string(run.Send(transition, run.Info().version()));
}

std::string Recall(const Run& run, const std::string& checkpoint) {
  Question question;
  question.arm = 1;
  question.checkpoint = checkpoint;
  Question history = question;
  history.lengths = 3;
  question.states = run.GetPolicy({1, 0}, question).states;
  question.states = run.GetValues({0, 1}, question).states;
  return Show(run.GetValues({1, 1}, question).v) + ' ' + Show(run.GetValues({1, 0, 0, 1, 1, 1}, history).v);
}

class Driver {
 public:
  explicit Driver(std::string name) : name_(std::move(name)) {}

  std::string Do(const std::string& command, const std::string& argument) {
    if (command == "token")
      options_.token = argument;
    else if (command == "certificate")
      options_.certificate = argument;
    else if (command == "server_name")
      options_.server_name = argument;
    else if (command == "plaintext")
      options_.tls = false;
    else if (command == "patience")
      options_.patience = std::chrono::milliseconds(std::stoi(argument));
    else if (command == "connect")
      client_.emplace(argument, options_);
    else if (command == "open")
      agent_ = run().OpenAgent({argument == "realtime", argument == "evaluate"});
    else if (command == "serve")
      agent_ = run().OpenAgent({false, false, 1, argument});
    else if (command == "close")
      agent_->Close();
    else
      return Ask(command, argument);
    return "ok";
  }

 private:
  std::string Ask(const std::string& command, const std::string& argument) {
    if (command == "local") return IsLocal(argument) ? "yes" : "no";
    if (command == "reset") return Show(agent_->Reset({0, 0}));
    if (command == "step") return Show(agent_->Step({0, 1}, 1));
    if (command == "terminate") return Show(agent_->Step({1, 1}, 2, true, true));
    if (command == "truncate") return Show(agent_->Step({1, 1}, 2, false, true));
    if (command == "misshape") return Show(agent_->Step({0, 1, 2}, 100));
    if (command == "take_over") {
      Extras extras;
      extras.taken_actions = 1;
      extras.overridden = true;
      extras.taken_log_probs = -0.5;
      extras.intrinsic_rewards = 0.25;
      return Show(agent_->Step({0, 1}, 1, false, false, extras));
    }
    if (command == "version") return std::to_string(agent_->version());
    if (command == "steps") return std::to_string(run().Info().steps());
    if (command == "value") return Show(run().GetValues({0.5, -0.5}).v);
    if (command == "large") {
      const std::vector<float> observations(2 * std::stoi(argument));
      return std::to_string(run().GetPolicy(observations).actions.Vector().size());
    }
    if (command == "recall") return Recall(run(), argument);
    if (command == "upload") return Upload(run());
    if (command == "nested") return Nested(*client_, name_);
    if (command == "list") {
      const auto reply = client_->connection().Call(&v1::RunService::Stub::ListRuns, v1::ListRunsRequest());
      return std::to_string(reply.runs_size());
    }
    throw std::invalid_argument("there is no command " + command);
  }

  Run run() const { return client_->FindRun(name_); }

  std::string name_;
  Options options_;
  std::optional<Client> client_;
  std::optional<Agent> agent_;
};

int main(int, char** argv) {
  Driver driver(argv[1]);
  for (std::string line; std::getline(std::cin, line);) {
    const std::size_t space = line.find(' ');
    try {
      std::cout << driver.Do(line.substr(0, space), space == line.npos ? "" : line.substr(space + 1));
    } catch (const Error& error) {
      std::cout << "error " << error.code() << ' ' << error.what();
    }
    std::cout << std::endl;
  }
}
