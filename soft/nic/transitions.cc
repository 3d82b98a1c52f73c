#include "soft/nic/transitions.h"

#include <fmt/core.h>

#include <array>
#include <optional>

namespace fenceline::nic {
namespace {

struct Masks {
  int required = 0;
  int optional = 0;
};

constexpr int kPlace = IBV_QP_PKEY_INDEX | IBV_QP_PORT;
constexpr int kReliability =
    IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;

constexpr int Change(ibv_qp_state from, ibv_qp_state to) {
  return static_cast<int>(from) << 8 | static_cast<int>(to);
}

std::optional<Masks> ConnectedMasks(bool reliable, int change) {
  const int responder = reliable ? IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER : 0;
  const int requester = reliable ? kReliability : 0;
  const int running = IBV_QP_CUR_STATE | IBV_QP_ALT_PATH | IBV_QP_ACCESS_FLAGS |
                      IBV_QP_PATH_MIG_STATE | (reliable ? IBV_QP_MIN_RNR_TIMER : 0);
  switch (change) {
    case Change(IBV_QPS_RESET, IBV_QPS_INIT): return Masks{kPlace | IBV_QP_ACCESS_FLAGS};
    case Change(IBV_QPS_INIT, IBV_QPS_INIT): return Masks{0, kPlace | IBV_QP_ACCESS_FLAGS};
    case Change(IBV_QPS_INIT, IBV_QPS_RTR):
      return Masks{IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | responder,
                   IBV_QP_ALT_PATH | IBV_QP_ACCESS_FLAGS | IBV_QP_PKEY_INDEX};
    case Change(IBV_QPS_RTR, IBV_QPS_RTS): return Masks{IBV_QP_SQ_PSN | requester, running};
    case Change(IBV_QPS_RTS, IBV_QPS_RTS):
    case Change(IBV_QPS_SQD, IBV_QPS_RTS): return Masks{0, running};
    case Change(IBV_QPS_RTS, IBV_QPS_SQD): return Masks{0, IBV_QP_EN_SQD_ASYNC_NOTIFY};
    case Change(IBV_QPS_SQD, IBV_QPS_SQD):
      return Masks{0, (running & ~IBV_QP_CUR_STATE) | IBV_QP_AV | IBV_QP_PKEY_INDEX | responder |
                          requester | (reliable ? IBV_QP_PORT : 0)};
    case Change(IBV_QPS_SQE, IBV_QPS_RTS): return Masks{0, IBV_QP_CUR_STATE | IBV_QP_ACCESS_FLAGS};
    default: return std::nullopt;
  }
}

std::optional<Masks> DatagramMasks(bool reliable, int change) {
  constexpr int kRunning = IBV_QP_CUR_STATE | IBV_QP_QKEY;
  switch (change) {
    case Change(IBV_QPS_RESET, IBV_QPS_INIT): return Masks{kPlace | IBV_QP_QKEY};
    case Change(IBV_QPS_INIT, IBV_QPS_INIT): return Masks{0, kPlace | IBV_QP_QKEY};
    case Change(IBV_QPS_INIT, IBV_QPS_RTR):
    case Change(IBV_QPS_SQD, IBV_QPS_SQD): return Masks{0, IBV_QP_PKEY_INDEX | IBV_QP_QKEY};
    case Change(IBV_QPS_RTR, IBV_QPS_RTS):
      return Masks{IBV_QP_SQ_PSN, kRunning | (reliable ? IBV_QP_RNR_RETRY : 0)};
    case Change(IBV_QPS_RTS, IBV_QPS_RTS):
    case Change(IBV_QPS_SQD, IBV_QPS_RTS):
    case Change(IBV_QPS_SQE, IBV_QPS_RTS): return Masks{0, kRunning};
    case Change(IBV_QPS_RTS, IBV_QPS_SQD): return Masks{0, IBV_QP_EN_SQD_ASYNC_NOTIFY};
    default: return std::nullopt;
  }
}

std::optional<Masks> DcInitiatorMasks(int change) {
  switch (change) {
    case Change(IBV_QPS_RESET, IBV_QPS_INIT): return Masks{kPlace};
    case Change(IBV_QPS_INIT, IBV_QPS_INIT): return Masks{0, kPlace};
    case Change(IBV_QPS_INIT, IBV_QPS_RTR):
      return Masks{IBV_QP_PATH_MTU, IBV_QP_PKEY_INDEX | IBV_QP_AV};
    case Change(IBV_QPS_RTR, IBV_QPS_RTS):
      return Masks{IBV_QP_SQ_PSN | kReliability, IBV_QP_MIN_RNR_TIMER};
    case Change(IBV_QPS_RTS, IBV_QPS_RTS): return Masks{0, IBV_QP_MIN_RNR_TIMER};
    default: return std::nullopt;
  }
}

std::optional<Masks> MasksFor(Service service, ibv_qp_state from, ibv_qp_state to) {
  const int change = Change(from, to);
  if (service == Service::kDcTarget) {
    if (change == Change(IBV_QPS_RESET, IBV_QPS_INIT)) return Masks{kPlace | IBV_QP_ACCESS_FLAGS};
    if (change != Change(IBV_QPS_INIT, IBV_QPS_RTR)) return std::nullopt;
    return Masks{IBV_QP_MIN_RNR_TIMER | IBV_QP_AV | IBV_QP_PATH_MTU};
  }
  if (to == IBV_QPS_RESET || (to == IBV_QPS_ERR && from != IBV_QPS_RESET)) return Masks{};
  if (service == Service::kDcInitiator) return DcInitiatorMasks(change);
  if (service == Service::kUd || service == Service::kSrd) {
    return DatagramMasks(service == Service::kSrd, change);
  }
  return ConnectedMasks(service == Service::kRc, change);
}

std::string MaskNames(unsigned mask) {
  constexpr auto kNames = std::to_array<std::string_view>({"STATE",
                                                           "CUR_STATE",
                                                           "EN_SQD_ASYNC_NOTIFY",
                                                           "ACCESS_FLAGS",
                                                           "PKEY_INDEX",
                                                           "PORT",
                                                           "QKEY",
                                                           "AV",
                                                           "PATH_MTU",
                                                           "TIMEOUT",
                                                           "RETRY_CNT",
                                                           "RNR_RETRY",
                                                           "RQ_PSN",
                                                           "MAX_QP_RD_ATOMIC",
                                                           "ALT_PATH",
                                                           "MIN_RNR_TIMER",
                                                           "SQ_PSN",
                                                           "MAX_DEST_RD_ATOMIC",
                                                           "PATH_MIG_STATE",
                                                           "CAP",
                                                           "DEST_QPN"});
  std::string names;
  for (unsigned bit = 0; bit < 32; ++bit) {
    if ((mask >> bit & 1) == 0) continue;
    names += names.empty() ? "" : ", ";
    names +=
        bit < kNames.size() ? fmt::format("IBV_QP_{}", kNames[bit]) : fmt::format("bit {}", bit);
  }
  return names;
}

}  // namespace

std::string CheckTransition(Service service, ibv_qp_state from, ibv_qp_state to, int mask) {
  const auto refusal = [&](std::string_view problem) {
    return fmt::format("{} from {} to {} {}", ServiceName(service), StateName(from), StateName(to),
                       problem);
  };
  const std::optional<Masks> masks = MasksFor(service, from, to);
  if (!masks) return refusal("is not a transition; the order is RESET, INIT, RTR, RTS");
  if (const int missing = masks->required & ~mask; missing != 0) {
    return refusal("needs " + MaskNames(missing));
  }
  if (const int extra = mask & ~(masks->required | masks->optional | IBV_QP_STATE); extra != 0) {
    return refusal("does not take " + MaskNames(extra));
  }
  return {};
}

std::string_view StateName(ibv_qp_state state) {
  constexpr auto kNames =
      std::to_array<std::string_view>({"RESET", "INIT", "RTR", "RTS", "SQD", "SQE", "ERR"});
  return state < kNames.size() ? kNames[state] : "an unknown state";
}

std::string_view ServiceName(Service service) {
  constexpr auto kNames = std::to_array<std::string_view>({"RC", "UC", "UD", "DCI", "DCT", "SRD"});
  return kNames[static_cast<size_t>(service)];
}

}  // namespace fenceline::nic
