// mooncake.engine: Mooncake's names, arguments and return values. engine.pyi describes them.
#include <algorithm>
#include <cstring>
#include <string>
#include <vector>

#include "bindings/mooncake/native/arguments.h"
#include "bindings/mooncake/native/transfer_engine.h"

namespace fenceline::mooncake {
namespace {

namespace py = pybind11;
using Class = py::class_<TransferEngine>;
using Object = const py::object&;
using Text = const std::string&;
using py::literals::operator""_a;
using transfer::Op;

// Mooncake's values, which are not those of Op.
enum class Opcode : uint8_t { kRead = 0, kWrite = 1 };

// The shape of a method that transfers.
struct Form {
  const char* name;
  bool is_batch;
  bool waits;
};

[[noreturn]] void NotOffered(const char* why) {
  PyErr_SetString(PyExc_NotImplementedError, why);
  throw py::error_already_set();
}

py::int_ Move(TransferEngine& self, Form form, Op op, Text target, Object local, Object remote,
              Object lengths) {
  const auto read = [&](Object object, const char* one, const char* many) {
    return form.is_batch ? ToNumbers(object, many) : std::vector{ToNumber(object, one)};
  };
  const std::vector<uint64_t> ours = read(local, "buffer", "buffers");
  const std::vector<uint64_t> theirs = read(remote, "peer_buffer_address", "peer_buffer_addresses");
  const std::vector<uint64_t> bytes = read(lengths, "length", "lengths");
  const Request request{.op = op, .local = ours, .remote = theirs, .lengths = bytes};
  if (form.waits) {
    return self.ZeroOrNegative(form.name, [&](Node& node) { node.Transfer(target, request); });
  }
  return self.ValueOrZero(form.name, [&](Node& node) { return node.Submit(target, request); });
}

template <typename Method, typename... More>
void DefineTransfer(Class& engine, Form form, const Method& method, const More&... more) {
  engine.def(form.name, method, "target_hostname"_a, py::arg(form.is_batch ? "buffers" : "buffer"),
             py::arg(form.is_batch ? "peer_buffer_addresses" : "peer_buffer_address"),
             py::arg(form.is_batch ? "lengths" : "length"), more..., "transport_hint"_a = "");
}

void DefineTransfers(Class& engine) {
  const auto fixed = [&](Form form, Op op) {
    DefineTransfer(
        engine, form,
        [=](TransferEngine& self, Text target, Object local, Object remote, Object lengths,
            Text /*hint*/) { return Move(self, form, op, target, local, remote, lengths); });
  };
  fixed({.name = "transfer_sync_write", .is_batch = false, .waits = true}, Op::kWrite);
  fixed({.name = "transfer_sync_read", .is_batch = false, .waits = true}, Op::kRead);
  fixed({.name = "batch_transfer_sync_write", .is_batch = true, .waits = true}, Op::kWrite);
  fixed({.name = "batch_transfer_sync_read", .is_batch = true, .waits = true}, Op::kRead);
  fixed({.name = "batch_transfer_async_write", .is_batch = true, .waits = false}, Op::kWrite);
  fixed({.name = "batch_transfer_async_read", .is_batch = true, .waits = false}, Op::kRead);
  fixed({.name = "transfer_submit_write", .is_batch = false, .waits = false}, Op::kWrite);

  const auto op_of = [](Opcode opcode) {
    return opcode == Opcode::kWrite ? Op::kWrite : Op::kRead;
  };
  for (const Form form : {Form{.name = "transfer_sync", .is_batch = false, .waits = true},
                          Form{.name = "batch_transfer_sync", .is_batch = true, .waits = true}}) {
    const auto method = [=](TransferEngine& self, Text target, Object local, Object remote,
                            Object lengths, Opcode opcode, Object notify, Text /*hint*/) {
      if (!notify.is_none()) NotOffered("there are no notifications here; pass None");
      return Move(self, form, op_of(opcode), target, local, remote, lengths);
    };
    DefineTransfer(engine, form, method, "opcode"_a, "notify"_a = py::none());
  }
  const Form form{.name = "batch_transfer_async", .is_batch = true, .waits = false};
  const auto method = [=](TransferEngine& self, Text target, Object local, Object remote,
                          Object lengths, Opcode opcode, Text /*hint*/) {
    return Move(self, form, op_of(opcode), target, local, remote, lengths);
  };
  DefineTransfer(engine, form, method, "opcode"_a);
}

int GetBatchTransferStatus(TransferEngine& self, Object batch_ids) {
  const std::vector<uint64_t> ids = ToNumbers(batch_ids, "batch_ids");
  return self.ZeroOrNegative("get_batch_transfer_status",
                             [&](Node& node) { python::Check(node.batch_ids().Wait(ids)); });
}

int TransferCheckStatus(TransferEngine& self, Object batch_id) {
  const uint64_t id = ToNumber(batch_id, "batch_id");
  std::optional<Status> verdict;
  const int failure = self.ZeroOrNegative("transfer_check_status", [&](Node& node) {
    verdict = node.batch_ids().Poll(id);
    if (verdict) python::Check(*verdict);
  });
  if (failure == 0) return verdict ? 1 : 0;
  return verdict && verdict->code() == Code::kTimeout ? -2 : -1;
}

int Register(TransferEngine& self, const char* method, const std::vector<uint64_t>& addresses,
             const std::vector<uint64_t>& lengths) {
  return self.ZeroOrNegative(method,
                             [&](Node& node) { node.regions().Register(addresses, lengths); });
}

int Unregister(TransferEngine& self, const char* method, const std::vector<uint64_t>& addresses) {
  return self.ZeroOrNegative(method, [&](Node& node) { node.regions().Unregister(addresses); });
}

void DefineRegistration(Class& engine) {
  engine.def(
      "register_memory",
      [](TransferEngine& self, Object address, Object capacity, Text /*location*/) {
        return Register(self, "register_memory", {ToNumber(address, "buffer_addr")},
                        {ToNumber(capacity, "capacity")});
      },
      "buffer_addr"_a, "capacity"_a, "location"_a = "*");
  engine.def(
      "batch_register_memory",
      [](TransferEngine& self, Object addresses, Object capacities, Text /*location*/) {
        return Register(self, "batch_register_memory", ToNumbers(addresses, "buffer_addresses"),
                        ToNumbers(capacities, "capacities"));
      },
      "buffer_addresses"_a, "capacities"_a, "location"_a = "*");
  engine.def(
      "unregister_memory",
      [](TransferEngine& self, Object address) {
        return Unregister(self, "unregister_memory", {ToNumber(address, "buffer_addr")});
      },
      "buffer_addr"_a);
  engine.def(
      "batch_unregister_memory",
      [](TransferEngine& self, Object addresses) {
        return Unregister(self, "batch_unregister_memory",
                          ToNumbers(addresses, "buffer_addresses"));
      },
      "buffer_addresses"_a);
}

uint64_t AllocateManagedBuffer(TransferEngine& self, Object length) {
  const uint64_t bytes = ToNumber(length, "length");
  return self.ValueOrZero("allocate_managed_buffer",
                          [&](Node& node) { return node.regions().Allocate(bytes); });
}

int FreeManagedBuffer(TransferEngine& self, Object buffer_addr, Object length) {
  const uint64_t address = ToNumber(buffer_addr, "buffer_addr");
  const uint64_t bytes = ToNumber(length, "length");
  return self.ZeroOrNegative("free_managed_buffer",
                             [&](Node& node) { node.regions().Free(address, bytes); });
}

int WriteBytesToBuffer(TransferEngine& self, Object buffer_addr, Object data, Object length) {
  const uint64_t address = ToNumber(buffer_addr, "buffer_addr");
  const uint64_t bytes = ToNumber(length, "length");
  const python::View view(py::isinstance<py::str>(data) ? data.attr("encode")() : data);
  const Bytes source = view.bytes();
  return self.ZeroOrNegative("write_bytes_to_buffer", [&](Node& node) {
    if (bytes > source.size()) {
      Refuse("the length is " + std::to_string(bytes) + ", and the data has " +
             std::to_string(source.size()) + " bytes; give no more than that");
    }
    node.regions().Touch(address, bytes,
                         [&](std::byte* to) { std::memmove(to, source.data(), bytes); });
  });
}

// No bytes could stand for a failure, so this one raises.
py::bytes ReadBytesFromBuffer(TransferEngine& self, Object buffer_addr, Object length) {
  const uint64_t address = ToNumber(buffer_addr, "buffer_addr");
  const uint64_t bytes = ToNumber(length, "length");
  std::string copy;
  try {
    self.Enter([&](Node& node) {
      node.regions().Touch(address, bytes,
                           [&](const std::byte* from) { copy = Bytes(from, bytes).text(); });
    });
  } catch (const Error& error) {
    throw py::value_error(error.what());
  }
  return copy;
}

uint64_t GetFirstBufferAddress(TransferEngine& self, Text name) {
  return self.ValueOrZero("get_first_buffer_address", [&](Node& node) -> uint64_t {
    const Peer::Table table = node.Probe(name);
    const auto first = std::ranges::min_element(
        table->regions, {}, [](const auto& region) { return region->listed.serial; });
    return first != table->regions.end() ? (*first)->listed.range.base : 0;
  });
}

void DefineSessions(Class& engine) {
  engine.def("initialize", &TransferEngine::Initialize, "local_hostname"_a, "metadata_server"_a,
             "protocol"_a, "device_name"_a);
  engine.def(
      "initialize_ext",
      [](TransferEngine& self, Text host, Text server, Text protocol, Text nics, Text /*type*/) {
        return self.Initialize(host, server, protocol, nics);
      },
      "local_hostname"_a, "metadata_server"_a, "protocol"_a, "device_name"_a, "metadata_type"_a);
  engine.def("get_rpc_port", [](TransferEngine& self) {
    int port = -1;
    self.ZeroOrNegative("get_rpc_port", [&](const Node& node) { port = node.port(); });
    return port;
  });
  engine.def("fenceline_device", [](TransferEngine& self) {
    std::string device;
    self.ZeroOrNegative("fenceline_device", [&](const Node& node) { device = node.device(); });
    return device;
  });
  engine.def(
      "send_probe",
      [](TransferEngine& self, Text name) {
        return self.ZeroOrNegative("send_probe", [&](Node& node) { node.Probe(name); });
      },
      "peer_server_name"_a);
  engine.def("get_first_buffer_address", &GetFirstBufferAddress, "segment_name"_a);
  for (const char* name : {"get_engine", "get_engine_ptr"}) {
    engine.def(name, [](const TransferEngine& /*self*/) {
      NotOffered(
          "this TransferEngine runs on Fenceline, and has no C++ engine of Mooncake's to share. "
          "Mooncake's store and mooncake.pg need the package mooncake-transfer-engine in its "
          "place");
    });
  }
}

void DefineModule(py::module_& module) {
  py::enum_<Opcode> opcode(module, "TransferOpcode", py::arithmetic(), py::module_local());
  opcode.value("Read", Opcode::kRead).value("Write", Opcode::kWrite).export_values();
  Class engine(module, "TransferEngine", py::module_local());
  engine.def(py::init<>());
  engine.attr("TransferOpcode") = opcode;
  DefineSessions(engine);
  DefineRegistration(engine);
  DefineTransfers(engine);
  engine.def("get_batch_transfer_status", &GetBatchTransferStatus, "batch_ids"_a);
  engine.def("transfer_check_status", &TransferCheckStatus, "batch_id"_a);
  engine.def("allocate_managed_buffer", &AllocateManagedBuffer, "length"_a);
  engine.def("free_managed_buffer", &FreeManagedBuffer, "buffer_addr"_a, "length"_a);
  engine.def("write_bytes_to_buffer", &WriteBytesToBuffer, "buffer_addr"_a, "data"_a, "length"_a);
  engine.def("read_bytes_from_buffer", &ReadBytesFromBuffer, "buffer_addr"_a, "length"_a);
  py::module_::import("atexit").attr("register")(py::cpp_function(&TransferEngine::CloseAll));
}

}  // namespace
}  // namespace fenceline::mooncake

PYBIND11_MODULE(engine, module) { fenceline::mooncake::DefineModule(module); }
