#include "soft/nic/netlink.h"

#include <linux/netlink.h>
#include <net/if.h>
#include <rdma/rdma_netlink.h>
#include <sys/sysmacros.h>

#include <cstring>

#include "soft/nic/machine.h"
#include "soft/nic/setup/sysfs.h"

namespace fenceline::nic {
namespace {

template <typename Value>
std::string RawBytes(const Value& value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

class Attributes {
 public:
  template <typename Number>
  Attributes& Add(uint16_t type, Number value) {
    return AddBytes(type, RawBytes(value));
  }
  Attributes& AddText(uint16_t type, std::string_view text) {
    return AddBytes(type, std::string(text) + '\0');
  }

  std::string bytes;

 private:
  Attributes& AddBytes(uint16_t type, const std::string& value) {
    bytes += RawBytes(nlattr{static_cast<uint16_t>(sizeof(nlattr) + value.size()), type}) + value;
    bytes.resize(NLA_ALIGN(bytes.size()));
    return *this;
  }
};

// Empty if there is none.
std::string_view FindAttribute(std::string_view all, uint16_t type) {
  for (nlattr header{}; all.size() >= sizeof header;) {
    std::memcpy(&header, all.data(), sizeof header);
    if (header.nla_len < sizeof header || header.nla_len > all.size()) break;
    if (header.nla_type == type) return all.substr(sizeof header, header.nla_len - sizeof header);
    all.remove_prefix(std::min<size_t>(NLA_ALIGN(header.nla_len), all.size()));
  }
  return {};
}

std::string DescribeNic(const Profile& profile, int nic, uint32_t index, bool is_of_port) {
  Attributes all;
  all.Add(RDMA_NLDEV_ATTR_DEV_INDEX, index)
      .AddText(RDMA_NLDEV_ATTR_DEV_NAME, profile.NicName(nic))
      .Add(RDMA_NLDEV_ATTR_PORT_INDEX, uint32_t{kOnlyPort});
  if (!is_of_port) {
    return all.Add(RDMA_NLDEV_ATTR_CAP_FLAGS, uint64_t{0})
        .AddText(RDMA_NLDEV_ATTR_FW_VERSION, kFirmwareVersion)
        .Add(RDMA_NLDEV_ATTR_NODE_GUID, be64toh(NicGuid(nic)))
        .Add(RDMA_NLDEV_ATTR_SYS_IMAGE_GUID, be64toh(NicGuid(nic)))
        .Add<uint8_t>(RDMA_NLDEV_ATTR_DEV_NODE_TYPE,
                      profile.is_efa() ? IBV_NODE_UNSPECIFIED : IBV_NODE_CA)
        .bytes;
  }
  const Machine* machine = Machine::IfRunning();
  const bool is_down = machine != nullptr && machine->IsDown(nic);
  all.Add<uint8_t>(RDMA_NLDEV_ATTR_PORT_STATE, is_down ? IBV_PORT_DOWN : IBV_PORT_ACTIVE)
      .Add<uint8_t>(RDMA_NLDEV_ATTR_PORT_PHYS_STATE, is_down ? 3 : 5);
  if (profile.is_infiniband) {
    all.Add<uint32_t>(RDMA_NLDEV_ATTR_LID, profile.Lid(nic))
        .Add<uint32_t>(RDMA_NLDEV_ATTR_SM_LID, profile.Lid(0));
  } else if (profile.is_ethernet()) {
    all.Add(RDMA_NLDEV_ATTR_NDEV_INDEX, if_nametoindex("lo"))
        .AddText(RDMA_NLDEV_ATTR_NDEV_NAME, "lo");
  }
  return all.bytes;
}

// Returns an error number.
int Describe(unsigned command, std::string_view given, std::vector<std::string>& bodies) {
  if (!ProcessSettings().ok()) return ENODEV;
  const Settings& settings = *ProcessSettings();
  if (command == RDMA_NLDEV_CMD_SYS_GET) {
    bodies.push_back(
        Attributes()
            .Add<uint8_t>(RDMA_NLDEV_SYS_ATTR_NETNS_MODE, 1)
            .Add<uint8_t>(RDMA_NLDEV_SYS_ATTR_COPY_ON_FORK, settings.profile.copies_on_fork)
            .bytes);
    return 0;
  }
  if (command == RDMA_NLDEV_CMD_GET_CHARDEV &&
      FindAttribute(given, RDMA_NLDEV_ATTR_CHARDEV_TYPE).starts_with("rdma_cm")) {
    bodies.push_back(Attributes()
                         .Add<uint64_t>(RDMA_NLDEV_ATTR_CHARDEV, makedev(kMiscMajor, kManagerMinor))
                         .Add<uint64_t>(RDMA_NLDEV_ATTR_CHARDEV_ABI, kManagerAbi)
                         .AddText(RDMA_NLDEV_ATTR_CHARDEV_NAME, "rdma_cm")
                         .bytes);
    return 0;
  }
  if (command != RDMA_NLDEV_CMD_GET && command != RDMA_NLDEV_CMD_PORT_GET) {
    return Unsupported(fmt::format("command {} of NETLINK_RDMA", command));
  }
  const std::string_view wanted = FindAttribute(given, RDMA_NLDEV_ATTR_DEV_INDEX);
  for (const int index : Machine::ListedIndexes(settings)) {
    if (!wanted.empty() && wanted != RawBytes(index)) continue;
    bodies.push_back(
        DescribeNic(settings.profile, index % kMaxNics, index, command == RDMA_NLDEV_CMD_PORT_GET));
  }
  return bodies.empty() && !wanted.empty() ? EINVAL : 0;
}

}  // namespace

std::vector<std::string> AnswerNetlink(std::string_view request, uint32_t port) {
  nlmsghdr asked{};
  if (request.size() < sizeof asked) return {};
  std::memcpy(&asked, request.data(), sizeof asked);
  const bool is_dump = (asked.nlmsg_flags & NLM_F_DUMP) == NLM_F_DUMP;
  const auto message = [&](uint16_t type, uint16_t flags, const std::string& body) {
    return RawBytes(nlmsghdr{static_cast<uint32_t>(sizeof asked + body.size()), type, flags,
                             asked.nlmsg_seq, port}) +
           body;
  };
  std::vector<std::string> answers;
  const int error =
      RDMA_NL_GET_CLIENT(asked.nlmsg_type) == RDMA_NL_NLDEV
          ? Describe(RDMA_NL_GET_OP(asked.nlmsg_type), request.substr(sizeof asked), answers)
          : EOPNOTSUPP;
  for (std::string& answer : answers)
    answer = message(asked.nlmsg_type, is_dump ? NLM_F_MULTI : 0, answer);
  if (error == 0 && is_dump) {
    answers.push_back(message(NLMSG_DONE, NLM_F_MULTI, RawBytes(0)));
  } else if (error != 0 || (asked.nlmsg_flags & NLM_F_ACK) != 0) {
    answers.push_back(message(NLMSG_ERROR, NLM_F_CAPPED, RawBytes(nlmsgerr{-error, asked})));
  }
  return answers;
}

}  // namespace fenceline::nic
