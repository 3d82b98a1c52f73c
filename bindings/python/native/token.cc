#include "bindings/python/native/native.h"
#include "bindings/python/native/operation.h"

namespace fenceline::python {
namespace {

py::object SubmitRequest(Handle<token::Agent>& agent, py::object pending, bool reads,
                         const std::string& text, const Pinned& pinned, uint64_t local,
                         uint64_t remote, std::optional<uint64_t> bytes, double timeout) {
  return Operation::Start(std::move(pending), [&](const CompletionPtr& completion) {
    const auto memory = pinned.memory->Use();
    const uint64_t window = token::Parse(text)->window_size;
    const token::Request request{.op = reads ? token::Op::kRead : token::Op::kWrite,
                                 .token = text,
                                 .memory = memory.object,
                                 .local = local,
                                 .remote = remote,
                                 .bytes = bytes.value_or(window - std::min(remote, window)),
                                 .timeout = Seconds(timeout)};
    Check(agent.Use()->Submit(
        request, [completion](const Status& status) { completion->Finish(Pack(status)); },
        [completion](const Status& status) { completion->Fail(status); }));
    return Operation::Canceller();
  });
}

py::object Revoke(Handle<token::Token>& self, py::object pending) {
  return Operation::Start(std::move(pending), [&](const CompletionPtr& completion) {
    Check(self.Use()->Revoke([completion] { completion->Finish(Pack()); }));
    return Operation::Canceller();
  });
}

}  // namespace

void DefineToken(py::module_& module) {
  Class<token::Token>(module, "Token")
      .def(
          "text", [](Handle<token::Token>& self) { return self.Use()->text(); }, kUnlocked)
      .def("revoke", Revoke);
  Class<token::Agent>(module, "TokenAgent")
      .def(
          "issue",
          [](Handle<token::Agent>& self, const Pinned& pinned, uint8_t access, uint64_t offset,
             std::optional<uint64_t> bytes) {
            const auto memory = pinned.memory->Use();
            return Share(self.Use()->Issue(*memory, token::Access{access}, offset, bytes));
          },
          kUnlocked)
      .def("submit", SubmitRequest);
  module.def(
      "start_token_agent",
      [](Handle<Engine>& engine, uint64_t dc_key, const std::string& address) {
        return Share(token::Agent::Start(*engine.Use(), {.dc_key = dc_key, .address = address}));
      },
      kUnlocked);
  module.def("parse_token", [](const std::string& text) {
    const token::Fields fields = token::Parse(text).value();
    return py::make_tuple(fields.window_size, py::bytes(fields.peer));
  });
  module.attr("DEFAULT_DC_KEY") = token::kDefaultDcKey;
}

}  // namespace fenceline::python
