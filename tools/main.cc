// The fenceline command: its flags, and the exit status for each kind of failure.
#include <fmt/core.h>

#include <CLI/CLI.hpp>
#include <array>
#include <cstdio>

#include "examples/embedding/demo.h"
#include "open.h"
#include "tools/bench.h"
#include "tools/chaos.h"
#include "tools/check.h"
#include "tools/checkpoint.h"
#include "tools/command.h"
#include "tools/exec.h"
#include "tools/exec_search.h"
#include "transport/base/text.h"

namespace fenceline::tools {
namespace {

CLI::Option* AddOptional(CLI::App& command, const char* name, std::optional<std::string>& value,
                         const char* type, const std::string& what) {
  return command
      .add_option_function<std::string>(
          name, [&value](const std::string& typed) { value = typed; }, what)
      ->type_name(type);
}

void AddMetricsFlag(CLI::App& command, std::optional<std::string>& address) {
  AddOptional(command, "--metrics", address, "ADDR",
              "Serve /metrics for Prometheus, and /state, over HTTP");
}

void AddDeviceFlag(CLI::App& command, std::string& device) {
  command
      .add_option(
          "--device", device,
          "tcp, shm[:dir=FOLDER], sim, verbs[:NAME], dc[:NAME], efa[:NAME], "
          "fabric:PROVIDER, tcp-rdm or auto. "
          "Several, with commas, are rails, and the NAME all gives one for each NIC. Default: "
          "FENCELINE_DEVICE, or tcp")
      ->type_name("D");
}

void AddTrustFlags(CLI::App& command, PeerFlags& flags) {
  command.add_option("--secret-file", flags.secret_file, "A shared secret, needed beyond loopback")
      ->type_name("FILE");
  command.add_flag("--allow-unauthenticated", flags.allow_unauthenticated,
                   "Listen beyond loopback with no secret");
}

void AddPeerFlags(CLI::App& command, PeerFlags& flags) {
  AddDeviceFlag(command, flags.device);
  AddOptional(command, "--faults", flags.faults, "PLAN",
              "A fault plan, or its file, for this side. Default: FENCELINE_FAULTS");
  command.add_option("--deployment", flags.deployment, "Peers must have the same")
      ->type_name("NAME");
  command.add_option("--epoch", flags.epoch, "A peer with an older one is refused")->type_name("N");
  AddTrustFlags(command, flags);
}

void AddCheckFlags(CLI::App& command, CheckFlags& flags) {
  AddDeviceFlag(command, flags.peer.device);
  CLI::Option* listen =
      command.add_option("--listen", flags.listen, "Be one end, and wait for the other")
          ->type_name("ADDR");
  command.add_option("--connect", flags.connect, "Be the other. With neither, both run here")
      ->type_name("ADDR")
      ->excludes(listen);
  AddTrustFlags(command, flags.peer);
  command.add_option("--deadline", flags.deadline, "How long to wait for the other end to come")
      ->type_name("TIME");
  command.add_flag("--json", flags.json, "Print one JSON object");
  command.add_flag("--as-child", flags.as_child)->group("");
}

void AddBenchFlags(CLI::App& command, BenchFlags& flags) {
  AddPeerFlags(command, flags.peer);
  command.add_option("--size", flags.size, "Payload of each operation, such as 4k")
      ->type_name("BYTES");
  command
      .add_option("--depth", flags.depth, "Operations in flight. Default: 1, or 4 MiB of messages")
      ->type_name("N");
  command.add_option("--seconds", flags.seconds, "Length of the run")->type_name("S");
  command.add_option("--deadline", flags.deadline, "Of each operation, such as 200ms")
      ->type_name("TIME");
  command.add_flag("--verify", flags.verify,
                   "Check every byte, and that released buffers stay untouched");
  command.add_option("--cpus", flags.cpus, "Pin the driving and the serving side, and spin")
      ->type_name("A,B");
  CLI::Option* listen = command.add_option("--listen", flags.listen, "Only serve, until signalled")
                            ->type_name("ADDR");
  command.add_option("--connect", flags.connect, "Only drive")->type_name("ADDR")->excludes(listen);
  AddMetricsFlag(command, flags.metrics);
  command.add_flag("--json", flags.json, "Print one JSON object");
  command.add_flag("--as-child", flags.as_child)->group("");
}

void AddTransferFlags(CLI::App& command, BenchFlags& flags) {
  command.add_option("--op", flags.op, "write or read")->type_name("OP");
  command.add_option("--batch", flags.batch, "Blocks in each batch, no two adjacent")
      ->type_name("N");
  command.add_option("--pool", flags.pool, "The memory that blocks are drawn from, on each side")
      ->type_name("BYTES");
  command
      .add_option("--memory", flags.memory,
                  "host or gpu. The latter is first checked, and then compared with cudaMemcpy and "
                  "host memory, by default on 4 batches of 256 blocks of 32 KiB")
      ->type_name("KIND");
  // One small block at a time would measure nothing but the latency of a copy.
  command.callback([&] {
    if (internal::Lowercase(internal::Trim(flags.memory)) != "gpu") return;
    if (command.count("--size") == 0) flags.size = "32k";
    if (command.count("--batch") == 0) flags.batch = "256";
    if (command.count("--depth") == 0) flags.depth = "4";
  });
}

void AddWorkloads(CLI::App& bench, BenchFlags& flags) {
  const auto add = [&](const char* name, const char* what) -> CLI::App& {
    CLI::App& command = *bench.add_subcommand(name, what);
    AddBenchFlags(command, flags);
    return command;
  };
  CLI::App& calls = add("rpc", "Calls that send --size bytes and get as many back");
  calls.add_option("--lanes", flags.lanes, "To the server")->type_name("N");
  calls
      .add_option("--rows", flags.rows, "Each call gets N random rows of --size bytes from a table")
      ->type_name("N");
  AddTransferFlags(add("transfer", "Batches of one-sided writes or reads of --size bytes"), flags);
  add("messages", "A stream of messages of --size bytes")
      .add_option("--mode", flags.mode, "coalesced, copied or zero-copy")
      ->type_name("M");
}

void AddCheckpointFlags(CLI::App& command, CheckpointFlags& flags, const char* deadline) {
  AddPeerFlags(command, flags.peer);
  AddOptional(command, "--deadline", flags.deadline, "TIME",
              fmt::format("How long to wait for the other side. Default: {}", deadline));
  AddMetricsFlag(command, flags.metrics);
  command.add_flag("--progress", flags.progress, "Show progress also where there is no terminal");
  command.add_flag("--json", flags.json, "Print one JSON object");
}

CLI::Option* AddList(CLI::App& command, const char* name, std::vector<std::string>& words,
                     const char* what) {
  return command.add_option(name, words, what)
      ->multi_option_policy(CLI::MultiOptionPolicy::TakeAll)
      ->type_name("")
      ->default_str("");
}

void AddSelectionFlags(CLI::App& command, CheckpointFlags& flags) {
  // CLI11 would take "[ab]" for a list, and the next PATH for a pattern.
  command
      .add_option_function<std::string>(
          "--exclude", [&flags](const std::string& pattern) { flags.exclude.push_back(pattern); },
          "Leave out what matches, as rsync does. It may be repeated")
      ->trigger_on_parse()
      ->type_name("PATTERN");
  command.add_flag("-n,--dry-run", flags.dry_run, "List what would change, and change nothing");
}

void AddExtrasFlags(CLI::App& command, CheckpointFlags& flags) {
  CLI::Option* remove = command.add_flag("--delete", flags.delete_extras,
                                         "Delete what a folder holds that its new version lacks");
  command.add_flag("--merge", flags.merge, "Keep that, beside what arrives")->excludes(remove);
}

void AddSendFlags(CLI::App& command, CheckpointFlags& flags) {
  AddList(command, "PATH", flags.paths, "Files, folders and links; - is standard input")
      ->required();
  AddOptional(command, "--to", flags.address, "ADDR",
              "The receiver's address. Only a dry run needs none");
  AddOptional(command, "--checkpoint", flags.checkpoint, "NAME",
              "All arrives in a folder of this name");
  AddOptional(command, "--rank", flags.rank, "K",
              "Which of the receiver's --senders this is, from 0");
  AddSelectionFlags(command, flags);
  command.add_option("--name", flags.name, "What standard input arrives as")->type_name("NAME");
  CLI::Option* follow = command.add_flag("-L,--follow-links", flags.follow_links,
                                         "Send what each link leads to, in its place");
  command
      .add_flag("--keep-links", flags.keep_links,
                "Send links as they are, also those that lead out of what is sent")
      ->excludes(follow);
  AddCheckpointFlags(command, flags, "1min, and for other ranks the receiver's");
}

void AddReceiveFlags(CLI::App& command, CheckpointFlags& flags) {
  command.add_option("DIR", flags.folder, "Where it arrives")->required()->type_name("");
  AddOptional(command, "--listen", flags.address, "ADDR", "The receiver's address")->required();
  command
      .add_option("--senders", flags.senders, "A checkpoint is whole when so many have finished")
      ->type_name("N");
  CLI::Option* serves =
      command.add_flag("--keep-listening", flags.keep_listening,
                       "Take checkpoint after checkpoint, and let peers fetch what DIR holds");
  AddOptional(command, "--keep", flags.keep, "N",
              "Delete all but the newest N that it has received")
      ->needs(serves);
  AddExtrasFlags(command, flags);
  AddCheckpointFlags(command, flags, "10min");
}

void AddFetchFlags(CLI::App& command, CheckpointFlags& flags) {
  command.add_option("DIR", flags.folder, "It arrives as DIR/NAME")->type_name("");
  AddList(command, "PATH", flags.paths, "Only these files or folders of the checkpoint");
  AddOptional(command, "--from", flags.address, "ADDR", "A receiver that keeps listening")
      ->required();
  AddOptional(command, "--checkpoint", flags.checkpoint, "NAME", "Default: the newest");
  AddOptional(command, "--rank", flags.rank, "K", "Only what that rank sent, and any PATH");
  command.add_flag("--list", flags.list, "List the checkpoints, oldest first, and fetch nothing");
  AddSelectionFlags(command, flags);
  AddExtrasFlags(command, flags);
  AddCheckpointFlags(command, flags, "1min");
}

std::array<CLI::App*, 3> AddCheckpointCommands(CLI::App& app, CheckpointFlags& flags) {
  CLI::App* send = app.add_subcommand("send", "Send a checkpoint, or what is missing of it");
  AddSendFlags(*send, flags);
  CLI::App* receive = app.add_subcommand("receive", "Receive checkpoints, from one sender or many");
  AddReceiveFlags(*receive, flags);
  CLI::App* fetch = app.add_subcommand("fetch", "Restore a checkpoint, or one rank's part of it");
  AddFetchFlags(*fetch, flags);
  return {send, receive, fetch};
}

void AddChaosFlags(CLI::App& command, ChaosFlags& flags) {
  command
      .add_option("--transport", flags.transport,
                  "rpc, transfer, messaging, stream, token or pubsub. Default: all")
      ->type_name("T");
  command
      .add_option("--profile", flags.profile, "rc, srd, dc, tcp, shm or fabric-shm. Default: all")
      ->type_name("P");
  CLI::Option* seeds =
      command.add_option("--seeds", flags.seeds, "How many scenarios. Default: 1000")
          ->type_name("N");
  command.add_option("--seconds", flags.seconds, "Or for how long")
      ->type_name("S")
      ->excludes(seeds);
  command.add_option("--first-seed", flags.first_seed, "Where to start")->type_name("K");
  command
      .add_option("--jobs", flags.jobs,
                  "How many processes, or all for each processor. The findings are the same")
      ->type_name("N");
  command
      .add_option("--save", flags.save,
                  "Where to save a failure. Default: a new file in this folder")
      ->type_name("FILE");
  command.add_flag("--json", flags.json, "Print one JSON object");
}

void AddReplayFlags(CLI::App& command, ReplayFlags& flags) {
  command.add_option("FILE", flags.file, "A saved scenario")->required()->type_name("");
  command.add_option("--trace", flags.trace, "Write a trace that Perfetto opens")
      ->type_name("OUT.json");
  command.add_flag("--json", flags.json, "Print one JSON object");
}

void AddExecFlags(CLI::App& command, nic::Choices& flags, bool& is_strict) {
  command
      .add_option("--nic", flags.nic, "roce, ib, mlx5 or efa, and settings, as in efa:rdma=read")
      ->type_name("KIND");
  command.add_option("--nics", flags.nics, "How many")->type_name("N");
  command.add_option("--fabric", flags.fabric, "Processes that name the same one reach each other")
      ->type_name("NAME");
  command.add_option("--faults", flags.faults, "A fault plan, or its file")->type_name("PLAN");
  command.add_flag("--strict", is_strict, "Fail if the NIC finds a bug in any of the processes");
  command
      .add_option("--ignore", flags.ignore, "Kinds of bug not to report, as in overrun,remote-key")
      ->type_name("KINDS");
  command.add_flag("--no-ptrace", flags.no_ptrace, "Work as where ptrace is not allowed");
  command.footer("After these come -- PROGRAM ARGS...");
}

void AddSearchFlags(CLI::App& command, SearchFlags& flags) {
  CLI::Option* search =
      command
          .add_option("--search", flags.runs,
                      "Run it under N random plans, and shrink one under which it fails or hangs")
          ->type_name("N")
          ->excludes("--faults");
  command.add_option("--kinds", flags.kinds, "Of fault to draw, as in link-down,lost-ack")
      ->type_name("KINDS")
      ->needs(search);
  command
      .add_option("--timeout", flags.timeout,
                  "What counts as a hang. Default: 15s, and ten times the run with no faults")
      ->type_name("TIME")
      ->needs(search);
  command.add_option("--first-seed", flags.first_seed, "Where to start")
      ->type_name("K")
      ->needs(search);
  command.add_flag("--json", flags.json, "Print one JSON object")->needs(search);
}

// Takes exec's program off the command line, so that CLI11 reads nothing into its arguments.
std::vector<std::string> CutProgram(const CLI::App& exec, int& argc, char** argv) {
  const std::vector<std::string> words(argv, argv + argc);
  if (argc < 2 || words[1] != "exec") return {};
  int first = 2;
  while (first < argc && words[first].starts_with('-') && words[first] != "--") {
    const CLI::Option* flag = exec.get_option_no_throw(words[first++]);
    if (flag != nullptr && flag->get_items_expected_min() > 0) ++first;
  }
  if (first >= argc) return {};
  argc = first;
  return {words.begin() + first + (words[first] == "--" ? 1 : 0), words.end()};
}

struct ExecFlags {
  nic::Choices choices;
  bool is_strict = false;
  SearchFlags search;
};

int Exec(const CLI::App& command, const ExecFlags& flags, const std::vector<std::string>& program) {
  if (command.count("--search") == 0) return RunExec(flags.choices, flags.is_strict, program);
  return RunExecSearch(flags.search, flags.choices, flags.is_strict, program);
}

int ShowDevices(bool json) {
  const std::vector<DeviceInfo> devices = ListDevices();
  if (json) {
    PrintJson(devices);
    return kExitFine;
  }
  size_t width = 0;
  for (const DeviceInfo& device : devices) width = std::max(width, device.name.size());
  for (const DeviceInfo& device : devices) {
    fmt::print("{:<{}}  {:<10}  {}\n", device.name, width, device.usable ? "usable" : "not usable",
               device.reason);
    for (const auto& [key, value] : device.details) {
      fmt::print("{:<{}}  {:<13}  {}\n", "", width, key, value);
    }
  }
  return kExitFine;
}

// CLI11 would only say that a subcommand is required.
void RequireCommand(const CLI::App& app, std::string_view path) {
  if (!app.get_subcommands().empty()) return;
  std::string names;
  for (const CLI::App* command : app.get_subcommands({})) {
    names += (names.empty() ? "" : ", ") + command->get_name();
  }
  UsageError(fmt::format("`{0}` needs one of: {1}. See `{0} --help`", path, names));
}

int Run(int argc, char** argv) {
  CLI::App app("RDMA transports that keep their promises when things break.", "fenceline");
  app.set_version_flag("--version", "fenceline " FENCELINE_VERSION);
  app.require_subcommand(0, 1);
  app.option_defaults()->always_capture_default()->multi_option_policy(
      CLI::MultiOptionPolicy::TakeLast);

  std::string demo_device;
  CLI::App* demo =
      app.add_subcommand("demo", "Kill and restart a shard of an embedding table, under load");
  AddDeviceFlag(*demo, demo_device);

  bool json = false;
  CLI::App* devices =
      app.add_subcommand("devices", "List what is usable here, and why the rest is not");
  devices->add_flag("--json", json, "Print one JSON object");

  CheckFlags check_flags;
  CLI::App* check = app.add_subcommand("check", "Test what only hardware can settle, in a minute");
  AddCheckFlags(*check, check_flags);

  BenchFlags bench_flags;
  CLI::App* bench = app.add_subcommand("bench", "Load a transport and measure it");
  AddWorkloads(*bench, bench_flags);

  ChaosFlags chaos_flags;
  CLI::App* chaos = app.add_subcommand(
      "chaos", "Run random scenarios on the simulator; shrink and save a failure");
  AddChaosFlags(*chaos, chaos_flags);

  ReplayFlags replay_flags;
  CLI::App* replay = app.add_subcommand("replay", "Run a saved scenario and print its timeline");
  AddReplayFlags(*replay, replay_flags);

  CheckpointFlags checkpoint_flags;
  const auto [send, receive, fetch] = AddCheckpointCommands(app, checkpoint_flags);

  ExecFlags exec_flags;
  CLI::App* exec = app.add_subcommand("exec", "Run an unmodified RDMA program on virtual NICs");
  AddExecFlags(*exec, exec_flags.choices, exec_flags.is_strict);
  AddSearchFlags(*exec, exec_flags.search);
  const std::vector<std::string> program = CutProgram(*exec, argc, argv);

  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? kExitFine : kExitUsage;
  }
  RequireCommand(app, "fenceline");
  if (demo->parsed()) {
    return embedding::RunDemo(ChooseDevice(demo_device).ToString()) ? kExitFine : kExitFailed;
  }
  if (check->parsed()) return RunCheck(check_flags);
  if (exec->parsed()) return Exec(*exec, exec_flags, program);
  if (send->parsed()) return RunSend(checkpoint_flags);
  if (receive->parsed()) return RunReceive(checkpoint_flags);
  if (fetch->parsed()) return RunFetch(checkpoint_flags);
  if (chaos->parsed()) return RunChaos(chaos_flags);
  if (replay->parsed()) return RunReplay(replay_flags);
  if (devices->parsed()) return ShowDevices(json);
  RequireCommand(*bench, "fenceline bench");
  if (bench->got_subcommand("transfer")) return RunBench(TransferWorkload(), bench_flags);
  return RunBench(bench->got_subcommand("rpc") ? RpcWorkload() : MessagesWorkload(), bench_flags);
}

}  // namespace
}  // namespace fenceline::tools

int main(int argc, char** argv) {
  using namespace fenceline::tools;
  try {
    return Run(argc, argv);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "error: %s\n", error.what());
    const auto* ours = dynamic_cast<const fenceline::Error*>(&error);
    return ours != nullptr && ours->code() == fenceline::Code::kInvalidArgument ? kExitUsage
                                                                                : kExitFailed;
  }
}
