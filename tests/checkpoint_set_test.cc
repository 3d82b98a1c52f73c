// A checkpoint is one version of a set of files: it arrives as that, or not at all.
#include <sys/mman.h>

#include "tests/support/checkpoint.h"

namespace fenceline::test {
namespace {

using internal::Descriptor;

// Large enough to be watched for writers, rather than simply read again.
constexpr size_t kShardBytes = 100'000;

// A file's start in memory. The descriptor is closed at once, so only the mapping holds it open.
std::shared_ptr<volatile char> Map(const fs::path& path) {
  const Descriptor file(open(path.c_str(), O_RDWR | O_CLOEXEC));
  void* at = mmap(nullptr, 1, PROT_READ | PROT_WRITE, MAP_SHARED, file.get(), 0);
  EXPECT_NE(at, MAP_FAILED);
  return {static_cast<char*>(at), [at](volatile char*) { munmap(at, 1); }};
}

void Flip(const std::shared_ptr<volatile char>& byte) { *byte = static_cast<char>(*byte ^ 1); }

// A file on tmpfs that nobody has open for writing.
struct MemoryFile {
  explicit MemoryFile(off_t bytes) {
    const Descriptor made(memfd_create("shard", MFD_CLOEXEC));
    EXPECT_EQ(ftruncate(made.get(), bytes), 0);
    const std::string folder = "/proc/" + std::to_string(getpid()) + "/fd/";
    file = Descriptor(open((folder + std::to_string(made.get())).c_str(), O_RDONLY | O_CLOEXEC));
    link = folder + std::to_string(file.get());
  }

  Descriptor file;
  std::string link;
};

class CheckpointSet : public Checkpoint {
 protected:
  static void PutShards(const fs::path& folder, uint64_t version) {
    for (const int shard : {1, 2})
      Put(folder / std::to_string(shard), Pattern(kShardBytes, (version * 10) + shard));
  }

  // Without what waits in the partial folder.
  std::map<std::string, std::string> Visible() const {
    auto tree = Tree(to);
    std::erase_if(tree, [](const auto& entry) { return entry.first.starts_with(".fenceline-"); });
    return tree;
  }

  // Runs `meanwhile` when all of `paths` has been read and has arrived. Returns the sender.
  Process&& SendWithPause(const Words& paths, const std::function<void()>& meanwhile) {
    Input input(top / "input");
    sender.emplace(InShell(input.script(), Send(paths + Words{"-"})));
    input.AwaitReader();
    meanwhile();
    input.End();
    return std::move(*sender);
  }

  void ExpectRefusal(const Words& words, const Words& message) const {
    const Process::Ended run = Process(Send(words)).Wait();
    EXPECT_EQ(run.status, 2) << run.err;
    for (const std::string& part : message) EXPECT_THAT(run.err, HasSubstr(part));
  }

  // Stops the switch of `folder` and `index` half way: a second receiver comes for `index`.
  void LeaveHalfSwitched(const fs::path& folder, const Words& flags) {
    Put(from / "index", "newer");
    const Input input(top / "rival");
    const Process rival(OnDevice({"receive", to, "--listen", "127.0.0.1:0"}, {}));
    std::optional<Process> rivals_sender;
    const auto interfere = [&] {
      rivals_sender.emplace(
          InShell(input.script(),
                  OnDevice({"send", "-", "--to", ListeningAddress(rival)}, {"--name", "index"})));
      input.AwaitReader();
    };
    Receive(flags);
    BothFail(SendWithPause({folder, from / "index"}, interfere),
             {"another receiver", "incomplete"});
  }

  // Those of `set`, beside it and inside it.
  size_t MarkersOfSet() const {
    return std::ranges::count_if(Tree(to), [](const auto& entry) {
      return entry.first.starts_with("set") && entry.first.ends_with(".fenceline-incomplete");
    });
  }

  // The receiver refuses `set`, and leaves all as it was.
  void ExpectNoDamage(const Words& flags, const std::string& script, const Words& message) {
    const auto before = Visible();
    Receive(flags, script);
    BothFail(Process(Send({set})), message);
    EXPECT_EQ(Visible(), before);
  }

  const fs::path set = from / "set";
  std::optional<Process> sender;
};

TEST_P(CheckpointSet, AnyChangeAfterAFileWasReadFailsBothSidesAndReplacesNothing) {
  const std::map<std::string, std::function<void()>> changes{
      {"set/1' changed",
       [&] {
         const auto time = fs::last_write_time(set / "1");
         std::fstream(set / "1") << "new";
         fs::last_write_time(set / "1", time);
       }},
      {"set/2' changed", [&] { fs::permissions(set / "2", fs::perms(0600)); }},
      {"set' changed, or gained", [&] { Put(set / "3", ""); }},
      {"lost a name", [&] { fs::remove(set / "2"); }}};
  for (const auto& [message, change] : changes) {
    SCOPED_TRACE(message);
    fs::remove_all(set);
    PutShards(set, 1);
    // One is there already, and is skipped.
    Put(to / "set/1", Contents(set / "1"));
    Put(to / "set/2", "older");
    const auto before = Visible();
    Receive();
    BothFail(SendWithPause({set}, change), {message});
    EXPECT_EQ(Visible(), before);
  }
}

TEST_P(CheckpointSet, AChangeThroughAMappingIsNoticedAndAnIdleWriterDoesNoHarm) {
  for (const size_t bytes : {size_t{10}, kShardBytes}) {
    Put(set / "1", Pattern(bytes, 1));
    const auto mapped = Map(set / "1");
    // Only the first write to a page sets the file's times.
    Flip(mapped);
    Receive();
    BothFail(SendWithPause({set}, [&] { Flip(mapped); }), {"set/1' changed"});
    Receive();
    BothSucceed(Process(Send({set})));
    EXPECT_EQ(Tree(to / "set"), Tree(set));
  }
}

// On tmpfs, a page that is read first is then written with no fault, and so no new time.
TEST_P(CheckpointSet, SoIsAWriterThatComesAndGoesBetweenTheLooks) {
  const MemoryFile shard(kShardBytes);
  Receive();
  BothFail(SendWithPause({"-L", shard.link}, [&] { Flip(Map(shard.link)); }), {"changed"});
}

TEST_P(CheckpointSet, AFileWithNoWriterIsReadOnlyOnce) {
  constexpr size_t kBytes = 8 << 20;
  const MemoryFile shard(kBytes);
  if (fcntl(shard.file.get(), F_SETLEASE, F_RDLCK) != 0 ||
      fcntl(shard.file.get(), F_SETLEASE, F_UNLCK) != 0 || !fs::exists("/proc/self/io")) {
    GTEST_SKIP() << "it needs file leases, and the kernel's count of bytes read";
  }
  const auto bytes_read = [&](const MemoryFile& file) {
    Receive();
    // A shell's count includes that of the children it has waited for.
    const std::string script = R"("$@" >&2 && sed -n 's/^rchar: //p' /proc/$$/io)";
    const Process::Ended sent = Process(InShell(script, Send({"-L", file.link}))).Wait();
    EXPECT_EQ(receiver->Wait().status, 0) << sent.err;
    return std::stod(sent.out);
  };
  EXPECT_NEAR((bytes_read(shard) - bytes_read(MemoryFile(0))) / kBytes, 1, 0.5);
}

TEST_P(CheckpointSet, NothingIsReplacedUntilAllHasArrivedAndARerunSendsNothingTwice) {
  PutShards(to / "set", 1);
  PutShards(set, 2);
  Put(set / "new/dropped", "later");
  const auto before = Visible();
  Receive();
  {
    const Input input(top / "input");
    const Process killed(InShell(input.script(), Send({set, "-"})));
    input.AwaitReader();
    receiver.reset();
  }
  EXPECT_EQ(Visible(), before);
  fs::remove(set / "new/dropped");
  Receive();
  EXPECT_EQ(BothSucceed(Process(Send({set}))).at("bytes_sent"), 0);
  EXPECT_EQ(Tree(to), Tree(from));
}

TEST_P(CheckpointSet, MarkersStandWhileTheSwitchIsUnfinishedAndARerunFinishesIt) {
  PutShards(to / "set", 1);
  PutShards(set, 2);
  Put(to / "index", "older");
  const Words paths{set, from / "index"};
  LeaveHalfSwitched(set, {});
  EXPECT_TRUE(Contents(to / "set/1") == Contents(set / "1"));
  EXPECT_EQ(Contents(to / "index"), "older");
  for (const char* marked : {"set", "set/set", "index"})
    EXPECT_TRUE(fs::exists(to / (std::string(marked) + ".fenceline-incomplete"))) << marked;
  ExpectRefusal({to / "set"}, {"incomplete"});

  Put(from / "stdin", "x");
  Receive();
  EXPECT_EQ(BothSucceed(Process(Send(paths + Words{from / "stdin"}))).at("bytes_sent"), 0);
  EXPECT_EQ(Tree(to), Tree(from));
}

TEST_P(CheckpointSet, APartThatWasCutShortStaysMarkedUntilItOrTheWholeArrives) {
  Put(top / "a/set/1", "one");
  Put(top / "b/set/2", "two");
  LeaveHalfSwitched(top / "a/set", {"--merge"});
  Receive({"--merge"});
  BothSucceed(Process(Send({top / "b/set"})));
  EXPECT_EQ(MarkersOfSet(), 2U);
  ExpectRefusal({to / "set/2"}, {"incomplete"});
  Receive({"--merge"});
  BothSucceed(Process(Send({top / "a/set"})));
  EXPECT_EQ(MarkersOfSet(), 0U);

  LeaveHalfSwitched(top / "b/set", {"--merge"});
  EXPECT_EQ(MarkersOfSet(), 2U);
  PutShards(set, 1);
  Receive();
  BothSucceed(Process(Send({set})));
  EXPECT_EQ(MarkersOfSet(), 0U);
  EXPECT_TRUE(fs::exists(to / "index.fenceline-incomplete"));
}

TEST_P(CheckpointSet, NothingThatIsMarkedFromOutsideIsSent) {
  for (const char* name : {"file", "file.fenceline-incomplete", "set/model/1",
                           "set.fenceline-incomplete", "set.other"}) {
    Put(from / name, "");
  }
  fs::create_directory(top / "links");
  fs::create_directory_symlink(set / "model", top / "links/model");
  Receive();
  for (const Words& words : std::vector<Words>{{from / "file"},
                                               {set},
                                               {set / "model/"},
                                               {set / "model/."},
                                               {set / "model/1"},
                                               {top / "links/model/1"},
                                               {top / "links", "-L"}}) {
    SCOPED_TRACE(words.front());
    ExpectRefusal(words, {".fenceline-incomplete' marks"});
  }
  BothSucceed(Process(Send({from / "set.other", top / "links/model", "--keep-links"})));
}

TEST_P(CheckpointSet, AMarkerOfAnotherCheckpointInASentFolderIsAnExtra) {
  Put(set / "inner/file", "");
  for (const char* marked : {"inner", "inner/inner", "inner/set"})
    Put(to / "set" / (std::string(marked) + ".fenceline-incomplete"), "");
  ExpectNoDamage({}, R"(exec "$@")", {".fenceline-incomplete'", "--delete"});
  Receive({"--delete"});
  BothSucceed(Process(Send({set})));
  EXPECT_EQ(Tree(to), Tree(from));
}

TEST_P(CheckpointSet, AFileNeverTakesThePlaceOfAFolderThatWasNotSent) {
  PutShards(to / "set", 1);
  Put(set, "a file");
  ExpectNoDamage({"--delete"}, R"(exec "$@")", {"'set' exists, and is a folder"});
}

TEST_P(CheckpointSet, ABindMountIsRefusedBeforeAnythingIsReplaced) {
  if (Process({"unshare", "-rm", "true"}).Wait().status != 0)
    GTEST_SKIP() << "it needs a mount namespace";
  Put(top / "outside/file", "stays");
  for (const char* name : {"1", "kept/file"}) Put(set / name, "newer");
  for (const char* name : {"1", "kept/file", "extra/deep/file"}) Put(to / "set" / name, "older");
  for (const std::string point : {"extra/deep", "extra/deep/file", "kept", "kept/file"}) {
    SCOPED_TRACE(point);
    const fs::path source = top / (point.ends_with("file") ? "outside/file" : "outside");
    ExpectNoDamage({"--delete"},
                   R"(exec unshare -rm sh -c 'mount --bind "$0" "$1" && shift && exec "$@"' ')" +
                       source.string() + "' '" + (to / "set" / point).string() + R"(' "$@")",
                   {"'set/" + point + "' is a mount point"});
    EXPECT_EQ(Contents(top / "outside/file"), "stays");
  }
}

TEST_P(CheckpointSet, AColleaguesFolderIsWrittenIfItMayBeAndElseNothingIs) {
  const auto give_away = [&](const char* name, mode_t mode) {
    const fs::path path = to / "set" / name;
    return chown(path.c_str(), 65534, getegid()) == 0 && chmod(path.c_str(), mode) == 0;
  };
  const std::string as_user =
      R"(exec setpriv --bounding-set=-dac_override,-dac_read_search,-fowner "$@")";
  for (const char* name : {"1", "shared/file"}) Put(set / name, "newer");
  for (const char* name : {"1", "shared/file", "extra/theirs/file"})
    Put(to / "set" / name, "older");
  if (geteuid() != 0 || !give_away(".", 02775))
    GTEST_SKIP() << "it needs root, to make another user's files";
  ASSERT_TRUE(give_away("extra/theirs", 0755));
  ExpectNoDamage({"--delete"}, as_user, {"remove 'set/extra/theirs'", "Permission denied"});
  ASSERT_TRUE(give_away("extra/theirs", 0775) && give_away("shared", 01777) &&
              give_away("shared/file", 0644));
  ExpectNoDamage({"--delete"}, as_user, {"remove 'set/shared/file'", "not permitted"});

  ASSERT_TRUE(give_away("shared", 02775));
  Receive({"--delete"}, as_user);
  BothSucceed(Process(Send({set})));
  for (const char* name : {".", "shared"}) {
    EXPECT_EQ(fs::status(to / "set" / name).permissions(), fs::perms(02775));
    fs::permissions(set / name, fs::perms(02775));
  }
  EXPECT_EQ(Tree(to), Tree(from));
}

TEST_P(CheckpointSet, AFileThatChangesAtTheReceiverMeanwhileStopsTheSwitch) {
  PutShards(set, 1);
  Put(to / "set/1", Contents(set / "1"));
  Receive();
  BothFail(SendWithPause({set}, [&] { Put(to / "set/1", "other"); }), {"changed 'set/1'"});
  EXPECT_EQ(Visible().size(), 2U);
}

TEST_P(CheckpointSet, WhatTheNewCheckpointLacksIsRefusedUnlessItMayBeDeletedOrKept) {
  PutShards(set, 2);
  PutShards(to / "set", 1);
  Put(to / "set/3", "a shard too many");
  Put(to / "unrelated", "stays");
  const auto before = Tree(to);
  Receive();
  BothFail(Process(Send({set})), {"'set/3'", "--delete", "--merge"});
  EXPECT_EQ(Tree(to), before);

  Receive({"--merge"});
  BothSucceed(Process(Send({set})));
  EXPECT_EQ(Contents(to / "set/3"), "a shard too many");

  Put(top / "outside/file", "stays");
  fs::create_symlink(top / "outside", to / "set/was a link");
  Put(set / "was a link/file", "new");
  Put(to / "set/was a folder/closed/file", "");
  fs::permissions(to / "set/was a folder/closed", fs::perms(0500));
  fs::create_symlink(top / "outside", to / "set/was a folder/link");
  Put(set / "was a folder", "new");
  Receive({"--delete"});
  BothSucceed(Process(Send({set})));
  EXPECT_EQ(Tree(to / "set"), Tree(set));
  EXPECT_EQ(Contents(to / "unrelated") + Contents(top / "outside/file"), "staysstays");
}

TEST_P(CheckpointSet, ALinkThatLeadsOutIsRefusedWithNoReceiver) {
  Put(set / "inner/file", "");
  Put(from / "blob", "");
  Put(top / "elsewhere/blob", "");
  fs::create_directory_symlink("..", set / "inner/up");
  address = "127.0.0.1:1";
  const Words remedy{"link'", "--follow-links", "-L", "--keep-links"};
  for (const fs::path& target :
       std::vector<fs::path>{"../blob", "../nowhere", "..", set / "inner/file", "inner/up/../blob",
                             "../../from/set/inner"}) {
    SCOPED_TRACE(target);
    fs::create_symlink(target, set / "link");
    ExpectRefusal({set}, remedy);
    fs::remove(set / "link");
  }
  // There, it would lead to another file of that name.
  fs::create_symlink("../blob", set / "link");
  ExpectRefusal({set, top / "elsewhere/blob"}, remedy);
  fs::create_symlink("set", from / "link");
  ExpectRefusal({from / "link"}, remedy);
  ExpectRefusal({set, "-L", "--keep-links"}, {"excludes"});
  ExpectRefusal({set, "-L"}, {"inner/up'", "levels of symbolic links"});
  fs::remove(set / "inner/up");
  fs::remove(from / "blob");
  ExpectRefusal({set, "-L"}, {"link'", "No such file", "--keep-links"});
}

TEST_P(CheckpointSet, LinksThatStayInsideArriveAsLinks) {
  Put(set / "inner/file", "");
  Put(from / "blob", "");
  for (const auto& [name, target] :
       std::map<std::string, std::string>{{"set/inner/up", ".."},
                                          {"set/through", "inner/up/inner//./file"},
                                          {"set/neighbour", "../blob"},
                                          {"set/dangling", "inner/nowhere"},
                                          {"set/loop", "loop"},
                                          {"latest", "set"}}) {
    fs::create_symlink(target, from / name);
  }
  Receive();
  BothSucceed(Process(Send({set, from / "blob", from / "latest"})));
  EXPECT_EQ(Tree(to), Tree(from));
}

TEST_P(CheckpointSet, LinksThatAreFollowedArriveAsWhatTheyLeadTo) {
  Put(top / "blobs/1", "one");
  fs::create_symlink("1", top / "blobs/alias");
  fs::create_directories(set);
  fs::create_symlink("../../blobs/alias", set / "file");
  fs::create_symlink(top / "blobs", set / "folder");
  fs::create_symlink("folder", set / "same folder");
  fs::create_symlink("set", from / "latest");
  Receive();
  EXPECT_EQ(BothSucceed(Process(Send({"--follow-links", from / "latest"}))).at("files"), 5);
  for (const char* name :
       {"file", "folder/1", "folder/alias", "same folder/1", "same folder/alias"})
    Put(top / "expected/latest" / name, "one");
  EXPECT_EQ(Tree(to), Tree(top / "expected"));
}

INSTANTIATE_TEST_SUITE_P(Device, CheckpointSet, ::testing::Values("tcp"), ParameterName);

}  // namespace
}  // namespace fenceline::test
