// What the ends of a reliable connection tell each other, and the GIDs that they then take.
#include "hw/verbs/rc_address.h"
#include "tests/support/rig.h"

namespace fenceline::test {
namespace {

using internal::Gid;
using internal::GidType;
using internal::RcAddress;

// Each bit of `kinds` stands for one kind. `host` makes the addresses its own.
std::vector<Gid> GidsOfKinds(unsigned kinds, uint8_t host) {
  const std::array<std::array<uint8_t, 16>, 4> addresses{
      {{0xfe, 0x80, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, host},
       {0x20, 0x01, 0x0d, 0xb8, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, host},
       {0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff, 169, 254, 0, host},
       {0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff, 192, 0, 2, host}}};
  std::vector<Gid> gids;
  for (uint32_t kind = 0; kind < internal::kMaxGidKinds; ++kind) {
    if ((kinds >> kind & 1) == 0) continue;
    gids.push_back({kind, kind < 4 ? GidType::kRoceV1 : GidType::kRoceV2, addresses[kind % 4]});
  }
  return gids;
}

TEST(GidPairs, BothEndsFindTheSameTwoWhateverTheirOrder) {
  for (unsigned both = 0; both < 255 * 255; both += 7) {
    const std::vector<Gid> ours = GidsOfKinds(1 + both % 255, 1);
    std::vector<Gid> theirs = GidsOfKinds(1 + both / 255, 2);
    std::ranges::reverse(theirs);
    const internal::GidPair here = PairGids(ours, theirs);
    const internal::GidPair there = PairGids(theirs, ours);
    ASSERT_TRUE(here.ours == there.theirs && here.theirs == there.ours) << both;
    const bool share_a_kind = ((1 + both % 255) & (1 + both / 255)) != 0;
    ASSERT_TRUE(!share_a_kind || here.ours.index == here.theirs.index) << both;
  }
}

TEST(GidPairs, AKindThatBothHaveGainedDoesNotReplaceTheOneThatWorks) {
  EXPECT_FALSE(PairGids(GidsOfKinds(0xa0, 1), GidsOfKinds(0xa0, 2)).ours.is_ipv4());
}

TEST(GidKeeper, ItKeepsTheFirstRoutableGidAndFindsItAgain) {
  internal::GidKeeper keeper;
  const auto choose = [&](const std::vector<Gid>& table) {
    return keeper.Choose(table, {}, internal::GidOrder::kOwn)->gid;
  };
  EXPECT_EQ(choose(GidsOfKinds(0x10, 1)).ToString(), "fe80::1");
  EXPECT_EQ(choose(GidsOfKinds(0x30, 1)).ToString(), "2001:db8::1");
  EXPECT_EQ(choose(GidsOfKinds(0xb0, 1)).ToString(), "2001:db8::1");
  EXPECT_EQ(choose(GidsOfKinds(0x90, 1)).ToString(), "::ffff:192.0.2.1");
  std::vector<Gid> table = GidsOfKinds(0xb0, 2);
  EXPECT_EQ(choose(table).ToString(), "2001:db8::2");
  table.push_back({9, GidType::kRoceV2, GidsOfKinds(0x20, 1).front().bytes});
  EXPECT_EQ(choose(table).index, 9U);
}

TEST(RcAddresses, TheLayoutIsAsDocumentedAndNothingElseIsTaken) {
  const RcAddress address{5,        16,     0x0201,     0x050403,
                          0x080706, 0x15b3, 0x10000003, GidsOfKinds(0x80, 1)};
  using namespace std::string_literals;
  const std::string bytes = "\5\x10\1\2\3\4\5\0\6\7\x08\0\xb3\x15\0\0\3\0\0\x10\1\2"s +
                            std::string(10, '\0') + "\xff\xff\xc0\0\2\1"s;
  EXPECT_EQ(address.ToString(), bytes);
  EXPECT_EQ(RcAddress::Parse(bytes).value_or(RcAddress()).ToString(), bytes);
  EXPECT_FALSE(RcAddress::Parse(bytes + "x"));
  for (size_t size = 0; size < bytes.size(); ++size) {
    EXPECT_FALSE(RcAddress::Parse(bytes.substr(0, size))) << size;
  }
  // The MTU, the two numbers of 24 bits, the count and the GID's type.
  for (const size_t at : {0, 7, 11, 20, 21}) {
    EXPECT_FALSE(RcAddress::Parse(std::string(bytes).replace(at, 1, "\x09"))) << at;
  }
}

}  // namespace
}  // namespace fenceline::test
