// The checkpoints of a whole job: many ranks, one checkpoint after another, and restoring them.
#include <list>

#include "tests/support/checkpoint.h"

namespace fenceline::test {
namespace {

class CheckpointJob : public Checkpoint {
 protected:
  // Its own shard, in a folder that all ranks send.
  Words Shard(int rank, uint64_t version, size_t bytes = 50'000) const {
    const fs::path folder = top / "ranks" / std::to_string(rank) / "step";
    const std::string name = "shard-" + std::to_string(rank);
    const std::string contents = Pattern(bytes, (version * 1000) + rank);
    Put(folder / name, contents);
    Put(from / "step" / name, contents);
    return {folder};
  }

  static Words Rank(int rank) { return {"--rank", std::to_string(rank)}; }

  // It has sent all of its own, and waits for others.
  static bool Waits(const Process& sender) {
    return Eventually([&] { return sender.err().find("waiting for") != std::string::npos; });
  }

  static Json Figures(Process&& command) {
    const Process::Ended ended = command.Wait();
    EXPECT_EQ(ended.status, 0) << ended.err;
    return ended.status == 0 ? Json::parse(ended.out) : Json();
  }

  static void Fails(Process&& command, int status, const Words& message) {
    const Process::Ended ended = command.Wait();
    EXPECT_EQ(ended.status, status) << ended.err;
    for (const std::string& part : message) EXPECT_THAT(ended.err, HasSubstr(part));
  }

  Json SendNamed(const std::string& name, const Words& words) const {
    return Figures(Process(Send(words + Words{"--checkpoint", name})));
  }

  Words Fetch(const Words& words) const { return OnDevice({"fetch", "--from", address}, words); }

  Words Stored() const {
    Words names;
    const Json listed = Figures(Process(Fetch({"--list"})));
    for (const Json& each : listed.at("checkpoints")) names.push_back(each.at("checkpoint"));
    return names;
  }

  static Words NamesIn(const fs::path& folder) {
    Words names;
    for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
      if (!entry.path().filename().native().starts_with(".fenceline-"))
        names.push_back(entry.path().filename());
    }
    std::ranges::sort(names);
    return names;
  }

  const fs::path back = top / "back";
  // Slow enough that a kill comes long before the end.
  const Words slow{"--faults", "delay every=4 for=40ms"};
};

TEST_P(CheckpointJob, SixtyFourRanksAppearTogetherAndNoneSucceedsBefore) {
  constexpr int kRanks = 64;
  for (int rank = 0; rank < kRanks; ++rank) Shard(rank, 1);
  fs::copy(from, to, fs::copy_options::recursive);
  const auto older = Tree(to / "step");
  Receive({"--senders", std::to_string(kRanks)});
  std::list<Process> senders;
  for (int rank = 1; rank < kRanks; ++rank)
    senders.emplace_back(Send(Shard(rank, 2) + Rank(rank) + Words{"--progress"}));
  for (const Process& sender : senders) {
    ASSERT_TRUE(Eventually([&] { return sender.err().ends_with("waiting for rank 0\n"); }));
    EXPECT_EQ(sender.out(), "");
  }
  EXPECT_EQ(Tree(to / "step"), older);
  Figures(Process(Send(Shard(0, 2) + Rank(0))));
  EXPECT_EQ(Tree(to / "step"), Tree(from / "step"));
  for (Process& sender : senders) EXPECT_EQ(Figures(std::move(sender)).at("files"), 1);
  EXPECT_EQ(Figures(std::move(*receiver)).at("files"), kRanks);
  EXPECT_EQ(Tree(to), Tree(from));
}

TEST_P(CheckpointJob, ARankThatDiesResumesWhetherOrNotItGivesItsRank) {
  constexpr size_t kBytes = 32 << 20;
  for (const bool is_ranked : {true, false}) {
    const auto rank = [&](int number) { return is_ranked ? Rank(number) : Words(); };
    const uint64_t version = is_ranked ? 1 : 2;
    Receive({"--senders", "2"});
    Process other(Send(Shard(0, version) + rank(0)));
    const Words words = Shard(1, version, kBytes) + rank(1);
    std::optional<Process> dying(std::in_place, Send(words + slow));
    AwaitPartial(8 << 20);
    dying.reset();
    EXPECT_LT(Figures(Process(Send(words))).at("bytes_sent"), kBytes - (2 << 20));
    Figures(std::move(other));
    EXPECT_EQ(Figures(std::move(*receiver)).at("files"), 2);
    EXPECT_EQ(Tree(to), Tree(from));
  }
}

TEST_P(CheckpointJob, WhatADeadJobHadSentDoesNotCompleteItsSuccessorsCheckpoint) {
  Receive({"--senders", "2"});
  std::optional<Process> dead(std::in_place, Send(Shard(0, 1) + Rank(0) + Words{"--progress"}));
  ASSERT_TRUE(Waits(*dead));
  dead.reset();
  Process first(Send(Shard(1, 2) + Rank(1) + Words{"--progress"}));
  ASSERT_TRUE(Waits(first));
  EXPECT_FALSE(fs::exists(to / "step"));
  Figures(Process(Send(Shard(0, 2) + Rank(0))));
  Figures(std::move(first));
  Figures(std::move(*receiver));
  EXPECT_EQ(Tree(to / "step"), Tree(from / "step"));
}

TEST_P(CheckpointJob, ARankThatDiesDuringTheSwitchHearsOfItsSuccessWhenItIsRunAgain) {
  using internal::Encode;
  const auto entry = [](uint8_t kind) {
    return Encode(kind, uint8_t{0}, uint32_t{0755}, uint64_t{0}, std::string("step"),
                  std::string());
  };
  Receive({"--senders", "2", "--keep-listening"});
  Process other(Send(Shard(0, 1)));
  // It never says that it has heard.
  for (int run = 0; run < 2; ++run) {
    ForgedCaller dying(GetParam(), address, ForgedCaller::kSender, "step");
    ASSERT_TRUE(dying.Ask(2, entry(2) + entry(3)) && dying.Ask(3) &&
                dying.Ask(4, Encode(uint32_t{2})) && dying.Ask(6, Encode(uint64_t{0})));
    EXPECT_TRUE(dying.Ask(7));
  }
  Figures(std::move(other));
  EXPECT_EQ(Figures(Process(Send(Shard(0, 1)))).at("bytes_sent"), 0);
  // Another version needs all ranks, also one whose part is the same.
  Process changed(Send(Shard(1, 2) + Words{"--progress"}));
  ASSERT_TRUE(Waits(changed));
  Figures(Process(Send(Shard(0, 1))));
  Figures(std::move(changed));
  Fails(Process(Send(Shard(0, 1) + Words{"--deadline", "2s"})), 1,
        {"1 of 2 senders", "--checkpoint"});
}

TEST_P(CheckpointJob, RanksThatNeverComeAreNamedByEitherSidesDeadline) {
  const Words deadline{"--deadline", "2s"};
  for (const bool is_receivers : {true, false}) {
    Receive(Words{"--senders", "6"} + (is_receivers ? deadline : Words()));
    BothFail(Process(Send(Shard(1, 1) + Rank(1) + (is_receivers ? Words() : deadline))),
             {"waited 2s for ranks 0, 2-5;"});
    EXPECT_THAT(NamesIn(to), ::testing::IsEmpty());
  }
  Receive({"--senders", "3"});
  Fails(Process(Send(Shard(0, 1) + Rank(3))), 2, {"3 senders", "no rank 3"});
  BothFail(Process(Send(Shard(0, 1) + deadline)), {"2 of 3 senders", "its rank"});
}

TEST_P(CheckpointJob, TwoRanksWithOnePathAllFailWithoutWaitingForTheRest) {
  Put(top / "a/step/same", "one");
  Put(top / "b/step/same/inner", "two");
  Put(top / "c/step/same", "one");
  for (const char* second : {"b/step", "c/step"}) {
    Receive({"--senders", "3"});
    Process first(Send({top / "a/step", "--rank", "2", "--progress"}));
    ASSERT_TRUE(Waits(first));
    const Words message{"ranks 0 and 2 both send 'step/same'"};
    BothFail(Process(Send({top / second, "--rank", "0"})), message);
    Fails(std::move(first), 1, message);
    EXPECT_THAT(NamesIn(to), ::testing::IsEmpty());
  }
}

TEST_P(CheckpointJob, WhatNoRankSendsIsAnExtraAndOneRanksFailureReachesAll) {
  Put(to / "step/shard-2", "of a larger job");
  Receive({"--senders", "2"});
  Process first(Send(Shard(0, 1)));
  BothFail(Process(Send(Shard(1, 1))), {"'step/shard-2'", "--delete"});
  Fails(std::move(first), 1, {"'step/shard-2'"});

  Receive({"--senders", "2", "--delete"});
  Process waiting(Send(Shard(0, 1) + Rank(0) + Words{"--progress"}));
  ASSERT_TRUE(Waits(waiting));
  Fails(Process(InShell(R"(exec "$@" </)", Send({"-", "--rank", "1"}))), 1, {"standard input"});
  BothFail(std::move(waiting), {"rank 1: cannot read 'standard input'"});

  Receive({"--senders", "2", "--delete"});
  Process again(Send(Shard(0, 1)));
  Figures(Process(Send(Shard(1, 1))));
  Figures(std::move(again));
  Figures(std::move(*receiver));
  EXPECT_EQ(Tree(to / "step"), Tree(from / "step"));
}

TEST_P(CheckpointJob, TheNewestStayAndNothingElseIsEverDeleted) {
  Put(from / "weights", Pattern(3 << 20, 1));
  Put(from / "closed/file", "", fs::perms(0400));
  fs::permissions(from / "closed", fs::perms(0500));
  fs::create_symlink("weights", from / "latest");
  const Words paths{from / "weights", from / "closed", from / "latest"};
  Put(to / "step-0/weights", "the user's own");
  const Words flags{"--keep-listening", "--keep", "2"};
  Receive(flags);
  EXPECT_EQ(SendNamed("step-9", paths).at("bytes_sent"), 3 << 20);
  Put(to / "step-9/notes", "the user's own");
  // What the last one has does not cross the network again.
  EXPECT_EQ(SendNamed("step-10", paths).at("bytes_sent"), 0);
  Put(to / "step-10/weights", "edited");
  SendNamed("step-11", paths);
  EXPECT_THAT(NamesIn(to / "step-9"), ::testing::ElementsAre("notes"));
  Fails(Process(Fetch({back, "--checkpoint", "step-9"})), 1, {"'step-9' was deleted"});
  receiver->Signal(SIGTERM);
  const Process::Ended ended = receiver->Wait();
  EXPECT_EQ(ended.status, 0);
  EXPECT_EQ(std::ranges::count(ended.out, '\n'), 3);

  Receive(flags);
  // One folder is its own name.
  Figures(Process(Send({from})));
  SendNamed("a-last", paths);
  EXPECT_THAT(Stored(), ::testing::ElementsAre("from", "a-last"));
  EXPECT_THAT(NamesIn(to), ::testing::ElementsAre("a-last", "from", "step-0", "step-10", "step-9"));
  EXPECT_EQ(NamesIn(to / "step-10").size(), 3U);
  EXPECT_THAT(receiver->err(), HasSubstr("'step-10/weights' is not as it was received"));
  EXPECT_EQ(Tree(to / "a-last"), Tree(from));

  // One that is gone does not count among those that stay.
  Process({"sh", "-c", R"(chmod -R u+w "$0" && rm -r "$0")", to / "a-last"}).Wait();
  SendNamed("next", paths);
  EXPECT_THAT(Stored(), ::testing::ElementsAre("from", "next"));
}

TEST_P(CheckpointJob, ACheckpointThatFailsOrStallsHoldsUpNoOther) {
  Put(from / "file", "text");
  Receive({"--keep-listening", "--keep", "1"});
  const Input input(top / "input");
  const Process stalled(InShell(input.script(), Send({"-", "--checkpoint", "stalled"})));
  input.AwaitReader();
  SendNamed("good", {from / "file"});
  Fails(Process(InShell(R"(exec "$@" </)", Send({"-", "--checkpoint", "bad"}))), 1, {"read"});
  Fails(Process(Send({from / "file", "-"})), 2, {"--checkpoint NAME"});
  EXPECT_THAT(Stored(), ::testing::ElementsAre("good"));
  EXPECT_THAT(receiver->err(), HasSubstr("'bad' has failed"));
}

TEST_P(CheckpointJob, WhatWasGivenUpIsSweptOnceTwoOthersHaveArrived) {
  Put(from / "folder/weights", Pattern(32 << 20, 1));
  Put(from / "small", "text");
  Receive({"--keep-listening"});
  for (const char* name : {"folder", "folder/weights"}) {
    const Process killed(Send(Words{from / name} + slow));
    AwaitPartial(name == std::string("folder") ? 4 << 20 : 24 << 20);
  }
  // So that it no longer waits for those two.
  Receive({"--keep-listening"});
  const auto partial_files = [&] {
    return std::ranges::distance(fs::directory_iterator(to / ".fenceline-partial")) - 1;
  };
  for (const fs::directory_entry& entry : fs::directory_iterator(to / ".fenceline-partial"))
    fs::last_write_time(entry, fs::last_write_time(entry) - 1h);
  SendNamed("first", {from / "small"});
  EXPECT_EQ(partial_files(), 4);
  SendNamed("second", {from / "small"});
  EXPECT_EQ(partial_files(), 0);
}

TEST_P(CheckpointJob, AReceiverThatWasStoppedDoesNotTakeItsSenderForGone) {
  Receive({"--deadline", "3s"});
  Input input(top / "input");
  Process sender(InShell(input.script(), Send({"-"})));
  input.AwaitReader();
  receiver->Signal(SIGSTOP);
  std::this_thread::sleep_for(4s);
  receiver->Signal(SIGCONT);
  input.End();
  BothSucceed(std::move(sender));
}

TEST_P(CheckpointJob, RanksFetchTheirOwnFilesBackSideBySide) {
  Receive({"--keep-listening", "--senders", "3"});
  Put(top / "ranks/0/step/config", "{}");
  Put(from / "step/config", "{}");
  std::list<Process> commands;
  for (int rank = 0; rank < 3; ++rank)
    commands.emplace_back(Send(Shard(rank, 1, (2 << 20) + rank) + Rank(rank)));
  for (Process& each : commands) Figures(std::move(each));

  EXPECT_EQ(Figures(Process(Fetch({top / "one", "config", "--rank", "2"}))).at("checkpoint"),
            "step");
  EXPECT_THAT(NamesIn(top / "one/step"), ::testing::ElementsAre("config", "shard-2"));
  commands.clear();
  for (int rank = 0; rank < 3; ++rank)
    commands.emplace_back(Fetch(Words{back, "config"} + Rank(rank)));
  for (Process& each : commands) Figures(std::move(each));
  EXPECT_EQ(Tree(back), Tree(from));

  EXPECT_EQ(Figures(Process(Fetch({back}))).at("bytes_sent"), 0);
  Put(back / "step/shard-3", "of a larger job");
  Fails(Process(Fetch({back})), 1, {"'step/shard-3'", "--delete"});
  Figures(Process(Fetch({back, "--delete"})));
  EXPECT_EQ(Tree(back), Tree(from));
  Fails(Process(Fetch({back, "--rank", "3"})), 2, {"ranks 0 to 2"});
  Fails(Process(Fetch({back, "--checkpoint", "stop"})), 1, {"no checkpoint 'stop'", "'step'"});

  fs::resize_file(to / "step/shard-1", 5);
  fs::remove(to / "step/shard-2");
  Fails(Process(Fetch({back})), 1, {"'step/shard-1' was received with 2097153 bytes"});
  Fails(Process(Fetch({back, "--exclude", "*-1"})), 1, {"'step/shard-2'", "missing"});
  Figures(Process(Fetch({back, "--rank", "0"})));
  EXPECT_EQ(Tree(back), Tree(from));
}

TEST_P(CheckpointJob, AFetchResumesAndItsCheckpointIsKeptUntilItEnds) {
  constexpr size_t kBytes = 48 << 20;
  const Words flags{"--keep-listening", "--keep", "1"};
  const auto await_some = [&] {
    ASSERT_TRUE(Eventually([&] { return fs::exists(back / ".fenceline-partial"); }));
    AwaitPartial(8 << 20, back);
  };
  Put(from / "old/weights", Pattern(kBytes, 1));
  Put(from / "new/weights", "small");
  Receive(flags + slow);
  Figures(Process(Send({from / "old"})));
  std::optional<Process> fetcher(std::in_place, Fetch({back}));
  await_some();
  fetcher.reset();
  EXPECT_THAT(NamesIn(back), ::testing::IsEmpty());
  EXPECT_LT(Figures(Process(Fetch({back}))).at("bytes_sent"), kBytes - (2 << 20));
  EXPECT_EQ(Tree(back / "old"), Tree(from / "old"));

  fs::remove_all(back);
  fetcher.emplace(Fetch({back}));
  await_some();
  Receive(flags);
  Figures(std::move(*fetcher));
  EXPECT_EQ(Tree(back / "old"), Tree(from / "old"));

  {
    ForgedCaller reader(GetParam(), address, ForgedCaller::kFetcher);
    ASSERT_TRUE(reader.Ask(9));
    Figures(Process(Send({from / "new"})));
    EXPECT_TRUE(fs::exists(to / "old/weights"));
    EXPECT_TRUE(reader.Ask(11));
    EXPECT_TRUE(reader.Ask(8));
  }
  EXPECT_TRUE(Eventually([&] { return NamesIn(to) == Words{"new"}; }));
}

TEST_P(CheckpointJob, AFetchNeverBringsAMixOfTwoVersions) {
  for (const char* name : {"1", "2"}) Put(to / "step" / name, Pattern(24 << 20, 1));
  Receive(Words{"--keep-listening"} + slow);
  Process fetcher(Fetch({back, "--checkpoint", "step"}));
  ASSERT_TRUE(Eventually([&] { return fs::exists(back / ".fenceline-partial"); }));
  AwaitPartial(4 << 20, back);
  fetcher.Signal(SIGSTOP);
  for (const char* name : {"1", "2"}) std::fstream(to / "step" / name) << "newer";
  fetcher.Signal(SIGCONT);
  Figures(std::move(fetcher));
  EXPECT_EQ(Tree(back / "step"), Tree(to / "step"));

  Put(to / "step.fenceline-incomplete", "");
  Fails(Process(Fetch({back, "1", "--checkpoint", "step"})), 1, {"'step' is marked as incomplete"});
}

TEST_P(CheckpointJob, NoRequestLeavesTheFolder) {
  using internal::Encode;
  Put(from / "secret", "outside");
  Put(to / "step/file", "inside!");
  Put(to / "other/file", "another");
  for (const char* link : {"step/out", "out"}) fs::create_directory_symlink(from, to / link);
  fs::create_symlink(from / "secret", to / "step/link");
  Receive({"--keep-listening"});
  for (const std::string& path : Words{"../other/file", from / "secret", "out/../../other"})
    Fails(Process(Fetch({back, path, "--checkpoint", "step"})), 2, {"is not plain"});
  Fails(Process(Fetch({back, "out/secret", "--checkpoint", "step"})), 1, {"it has no"});
  Fails(Process(Fetch({back, "secret", "--checkpoint", "out"})), 2, {"is a link"});
  Figures(Process(Fetch({back, "--checkpoint", "step"})));
  EXPECT_EQ(Tree(back / "step"), Tree(to / "step"));

  for (const char* name : {"..", "step/out", ".fenceline-partial", ".fenceline-received"})
    EXPECT_FALSE(ForgedCaller(GetParam(), address, ForgedCaller::kFetcher, name).is_greeted);
  EXPECT_FALSE(ForgedCaller(GetParam(), address, ForgedCaller::kFetcher, "step")
                   .Ask(9, Encode(std::string("../../from"))));
  ForgedCaller reader(GetParam(), address, ForgedCaller::kFetcher, "step");
  ASSERT_TRUE(reader.Ask(9));
  const auto read = [&](const std::string& path, uint32_t method = 15) {
    return reader.Ask(method, Encode(path, uint64_t{0}, uint32_t{7}));
  };
  EXPECT_THAT(read("step/file").value_or(""), ::testing::EndsWith("inside!"));
  for (const std::string& path : Words{"step/link", "step/out/secret", "step/../../from/secret",
                                       from / "secret", "other/file"}) {
    EXPECT_FALSE(read(path) || read(path, 14)) << path;
  }

  Receive();
  Fails(Process(Fetch({back, "--checkpoint", "step"})), 1, {"--keep-listening"});
}

TEST_P(CheckpointJob, AChangedFileSendsOnlyItsChangedBlocks) {
  constexpr size_t kMiB = 1 << 20;
  std::string bytes = Pattern((9 * kMiB) + 5, 1);
  const auto send = [&] {
    Put(from / "file", bytes);
    Receive();
    const Json sent = BothSucceed(Process(Send({from / "file"})));
    EXPECT_EQ(Tree(to), Tree(from));
    return sent.at("bytes_sent").get<size_t>();
  };
  EXPECT_EQ(send(), bytes.size());
  fs::create_hard_link(to / "file", top / "older");
  const std::string older = bytes;
  bytes[(3 * kMiB) + 1] ^= 1;
  bytes[(7 * kMiB) - 1] ^= 1;
  EXPECT_EQ(send(), 2 * kMiB);
  EXPECT_TRUE(Contents(top / "older") == older);
  bytes += "more";
  EXPECT_EQ(send(), 9U);
  bytes.resize((5 * kMiB) + 77);
  EXPECT_EQ(send(), 0U);
  bytes.clear();
  EXPECT_EQ(send(), 0U);
}

TEST_P(CheckpointJob, ADryRunNamesTheChangesAndMakesNone) {
  std::string weights = Pattern(3 << 20, 1);
  for (const fs::path& side : {from, to}) Put(side / "step/same", "same");
  Put(to / "step/weights", weights);
  Put(to / "step/extra", "");
  weights[0] ^= 1;
  Put(from / "step/weights", weights);
  Put(from / "step/new", "");
  const Json alone = Figures(Process(OnDevice({"send", from / "step", "--dry-run"}, {})));
  EXPECT_EQ(alone.at("changed").size(), 3U);

  Receive({"--delete"});
  const auto before = Tree(to);
  const Json dry = Figures(Process(Send({from / "step", "-n"})));
  EXPECT_EQ(dry.at("changed"), Json::parse(R"([{"path": "step/new", "bytes": 0},
                                               {"path": "step/weights", "bytes": 1048576}])"));
  EXPECT_EQ(dry.at("deleted"), Json::array({"step/extra"}));
  EXPECT_EQ(Tree(to), before);
  // The receiver is still waiting.
  EXPECT_EQ(BothSucceed(Process(Send({from / "step"}))).at("bytes_sent"), dry.at("bytes_sent"));

  Receive({"--keep-listening"});
  const Json fetched = Figures(Process(Fetch({back, "-n", "--checkpoint", "step"})));
  EXPECT_EQ(fetched.at("changed"), alone.at("changed"));
  EXPECT_FALSE(fs::exists(back));
  Put(back / "step/same", "same");
  const auto time = fs::last_write_time(back);
  EXPECT_EQ(
      Figures(Process(Fetch({back, "-n"}) + Words{"--checkpoint", "step"})).at("changed").size(),
      2U);
  EXPECT_EQ(fs::last_write_time(back), time);
}

TEST_P(CheckpointJob, WhatIsExcludedIsNeitherSentNorDeleted) {
  const Words kept{"a.pt", "deep/logs",  "deep/top",      "deep/x/cache2/file",
                   "c",    "deep/cache", "deep/x/y/file", "x.log"};
  for (const std::string& name : kept) Put(from / "step" / name, "");
  const auto expected = Tree(from);
  for (const char* name : {"a.tmp", "deep/.b.tmp", "logs/file", "top", "deep/x/cache/file", "b",
                           "deep/x/y/z.log", "deep/z.log"})
    Put(from / "step" / name, "");
  fs::create_symlink("/etc", from / "step/out.tmp");
  const Words words{"--exclude", "*.tmp",     "--exclude=logs/", "--exclude",
                    "/step/top", "--exclude", "deep/**/cache",   "--exclude",
                    "[ab]",      "--exclude", "- deep/**.log",   from / "step"};
  Receive();
  BothSucceed(Process(Send(words)));
  EXPECT_EQ(Tree(to), expected);

  for (const char* name : {"theirs.tmp", "gone/inner/theirs.tmp", "gone/file"})
    Put(to / "step" / name, "");
  Receive({"--delete"});
  BothSucceed(Process(Send(words)));
  EXPECT_TRUE(fs::exists(to / "step/theirs.tmp") && fs::exists(to / "step/gone/inner/theirs.tmp"));
  EXPECT_FALSE(fs::exists(to / "step/gone/file"));

  Fails(Process(Send({from / "step", "--exclude", "st*"})), 2, {"every PATH"});
  for (const char* pattern : {"", "./top"})
    Fails(Process(Send({from / "step", "--exclude", pattern})), 2, {"can match nothing"});
  EXPECT_THAT(Fenceline({"send", from / "step/", "-n", "--keep-links", "--exclude", "/top"}).err,
              HasSubstr("'/step/top'"));
  Put(from / "step/x.fenceline-incomplete", "");
  Fails(Process(Send(words + Words{"--exclude", "x*"})), 2, {"incomplete"});
}

TEST_P(CheckpointJob, ProgressHasARateAndTheTimeLeft) {
  Put(from / "file", Pattern(48 << 20, 1));
  Receive({"--faults", "delay every=2 for=1s"});
  const Process sender(Send({from / "file", "--progress"}));
  ASSERT_TRUE(Eventually([&] { return sender.err().find(" left") != std::string::npos; }));
  EXPECT_THAT(sender.err(),
              ::testing::ContainsRegex(
                  "[0-9]%  [0-9.]+ MB of 50.3 MB, 0 files, [0-9.]+ .?B/s, [0-9:]+ left"));
}

INSTANTIATE_TEST_SUITE_P(Device, CheckpointJob, ::testing::Values("tcp"), ParameterName);

}  // namespace
}  // namespace fenceline::test
