// The choices that the verbs device makes before it touches a NIC.
#include "hw/verbs/gid.h"

#include <arpa/inet.h>

#include "hw/verbs/verbs_device.h"
#include "tests/support/rig.h"

namespace fenceline::test {
namespace {

using internal::ChooseGid;
using internal::Gid;
using internal::VerbsSettings;
using enum internal::GidType;

Gid Entry(uint32_t index, internal::GidType type, const char* text) {
  Gid gid{.index = index, .type = type};
  EXPECT_EQ(inet_pton(AF_INET6, text, gid.bytes.data()), 1) << text;
  return gid;
}

TEST(Gid, ARoutableRoceV2EntryWinsWhereverItStands) {
  const Gid local_v1 = Entry(0, kRoceV1, "fe80::1");
  const Gid local_v2 = Entry(1, kRoceV2, "fe80::1");
  const Gid private_v1 = Entry(2, kRoceV1, "::ffff:10.0.0.7");
  const Gid global_v6 = Entry(5, kRoceV2, "2001:db8::7");
  const Gid private_v2 = Entry(9, kRoceV2, "::ffff:10.0.0.7");
  const std::vector<std::tuple<std::vector<Gid>, uint32_t, const char*>> cases{
      {{local_v1, local_v2, private_v1, global_v6, private_v2}, 9, "routable RoCE v2 over IPv4"},
      {{private_v2, Entry(4, kRoceV2, "::ffff:192.168.0.1")}, 4, "IPv4"},
      {{local_v1, local_v2, global_v6}, 5, "over IPv6"},
      {{Entry(0, kRoceV2, "::ffff:169.254.0.1"), global_v6}, 5, "over IPv6"},
      {{Entry(0, kRoceV2, "::"), Entry(1, kRoceV2, "fe80::"), private_v2}, 9, "IPv4"},
      {{local_v1, local_v2, private_v1}, 1, "link-local"},
      {{local_v1, private_v1}, 2, "RoCE v1"},
      {{local_v1}, 0, "RoCE v1"},
      {{Entry(0, kInfiniBand, "fe80::2:c903:1"), Entry(1, kInfiniBand, "fe80::")}, 0, "LID"},
  };
  for (const auto& [table, index, reason] : cases) {
    const internal::GidChoice choice = ChooseGid(table).value();
    EXPECT_EQ(choice.gid.index, index) << reason;
    EXPECT_THAT(std::string(choice.reason), HasSubstr(reason));
  }
}

TEST(Gid, DcFollowsCuObjectsOrder) {
  std::vector table{Entry(0, kRoceV2, "fe80::1"), Entry(1, kRoceV1, "::ffff:10.0.0.7"),
                    Entry(2, kRoceV1, "2001:db8::7"), Entry(3, kRoceV2, "::ffff:10.0.0.7"),
                    Entry(4, kRoceV2, "2001:db8::7")};
  for (; !table.empty(); table.pop_back()) {
    EXPECT_EQ(ChooseGid(table, {}, internal::GidOrder::kCuObject)->gid, table.back());
  }
}

TEST(Gid, AnOverrideIsObeyedOrExplained) {
  const std::vector table{Entry(0, kRoceV1, "fe80::1"), Entry(3, kRoceV2, "::ffff:10.0.0.7")};
  EXPECT_EQ(ChooseGid(table, 0)->gid.ToString(), "fe80::1");
  EXPECT_THAT(ChooseGid(table, 1).status().message(), HasSubstr("give one of 0, 3"));
  EXPECT_THAT(ChooseGid({}).status().message(), HasSubstr("ip address"));
}

TEST(VerbsSettings, EachCanBeSet) {
  const VerbsSettings settings =
      VerbsSettings::Parse("mlx5_1:port=2:GID=3:sl=4: tc = 96:timeout=18:retries=5:rnr_retries=1")
          .value();
  EXPECT_EQ(settings.nic, "mlx5_1");
  EXPECT_EQ(
      std::tuple(*settings.port, *settings.gid_index, settings.service_level,
                 settings.traffic_class, settings.timeout, settings.retries, settings.rnr_retries),
      std::tuple(2, 3U, 4, 96, 18, 5, 1));
  EXPECT_EQ(VerbsSettings::Parse("gid=1")->nic, "");
}

TEST(VerbsSettings, AMistakeIsNamedBeforeAnyNicIsTried) {
  for (const auto& [name, words] :
       std::map<std::string, std::string>{{"verbs:gdi=1", "did you mean 'gid=VALUE'"},
                                          {"verbs:a:b", "'b' is not a setting"},
                                          {"verbs:sl=16", "set it from 0 to 15"},
                                          {"verbs:timeout=0", "set it from 1 to 31"},
                                          {"verbs:mtu=1500", "1024"},
                                          {"verbs:tc=1:tc=2", "given twice"}}) {
    const Status status = Open(name).status();
    EXPECT_EQ(status.code(), Code::kInvalidArgument) << name;
    EXPECT_THAT(status.message(), HasSubstr(words));
  }
}

}  // namespace
}  // namespace fenceline::test
