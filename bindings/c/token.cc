#include "bindings/c/boundary.h"

using namespace fenceline;
using namespace fenceline::internal::c;

struct fl_token_agent {
  token::Agent object;
};

struct fl_token {
  token::Token object;
};

namespace {

token::Request RequestOf(const fl_token_request* pointer) {
  const fl_token_request given = ReadOperation(pointer, "request");
  token::Request request{.op = OpOf(given.op),
                         .token = Given(given.token, "the request's token"),
                         .memory = ObjectOf(given.memory),
                         .local = given.local,
                         .remote = given.remote,
                         .bytes = given.bytes};
  Override(request.timeout, given.timeout_ns);
  return request;
}

}  // namespace

fl_code fl_token_agent_start(fl_engine* engine, const fl_token_options* options,
                             fl_token_agent** agent, fl_error* error) {
  return Create(agent, error, [&] {
    const fl_token_options given = ReadOptions(options);
    token::AgentOptions chosen;
    Override(chosen.dc_key, given.dc_key);
    Override(chosen.address, given.address);
    return token::Agent::Start(Given(engine, "engine")->object, std::move(chosen));
  });
}

void fl_token_agent_destroy(fl_token_agent* agent) { delete agent; }

fl_code fl_token_issue(fl_token_agent* agent, const fl_memory* memory, fl_access access,
                       uint64_t offset, uint64_t bytes, fl_token** token, fl_error* error) {
  return Create(token, error, [&] {
    return Given(agent, "agent")
        ->object.Issue(Given(memory, "memory")->object, AccessOf(access), offset, bytes);
  });
}

const char* fl_token_text(const fl_token* token) {
  return token != nullptr ? token->object.text().c_str() : "";
}

fl_code fl_token_revoke(fl_token* token, void (*on_safe)(void*), void* context, fl_error* error) {
  return Guarded(error, [&] {
    return Given(token, "token")->object.Revoke(Plain(Given(on_safe, "on_safe"), context));
  });
}

void fl_token_destroy(fl_token* token) { delete token; }

fl_code fl_token_size(const char* text, uint64_t* bytes, fl_error* error) {
  return Guarded(error,
                 [&] { *Given(bytes, "bytes") = token::Parse(Given(text, "text"))->window_size; });
}

fl_code fl_token_run(fl_token_agent* agent, const fl_token_request* request, fl_error* error) {
  return Guarded(error, [&] { return Given(agent, "agent")->object.Run(RequestOf(request)); });
}

fl_code fl_token_submit(fl_token_agent* agent, const fl_token_request* request,
                        void (*on_done)(void*, const fl_error*),
                        void (*on_failure)(void*, const fl_error*), void* context,
                        fl_error* error) {
  return Guarded(error, [&] {
    return Given(agent, "agent")
        ->object.Submit(RequestOf(request), WithStatus(Given(on_done, "on_done"), context),
                        WithStatus(on_failure, context));
  });
}
