// The C API. tests/c has a caller in C, for the structs that can grow.
#include <fenceline/c.h>

#include <future>

#include "tests/support/rig.h"

namespace fenceline::test {
namespace {

constexpr int64_t kLong = kPatience.count();

void Fulfil(void* promise) { static_cast<std::promise<void>*>(promise)->set_value(); }

class CApi : public ::testing::Test {
 protected:
  CApi() {
    for (Side* side : {&near, &far}) {
      const fl_engine_options options{.size = sizeof options, .log_level = FL_LOG_ERROR};
      Ok(fl_engine_open("tcp", &options, &side->engine, &error));
      Ok(fl_memory_register(side->engine, side->bytes.data(), side->bytes.size(), nullptr,
                            &side->memory, &error));
    }
    Ok(fl_engine_listen(far.engine, "127.0.0.1:0", &address, &error));
  }

  // The engine goes first, which is allowed.
  ~CApi() override {
    for (Side* side : {&near, &far}) {
      fl_engine_destroy(side->engine);
      fl_memory_destroy(side->memory);
    }
  }

  void Ok(fl_code code) const { EXPECT_EQ(code, FL_OK) << error.message; }

  void Refused(fl_code code, const std::string& words) const {
    EXPECT_EQ(code, FL_INVALID_ARGUMENT) << words;
    EXPECT_THAT(error.message, HasSubstr(words));
    EXPECT_EQ(error.outcome, FL_NOT_STARTED);
  }

  struct Side {
    std::string bytes;
    fl_engine* engine = nullptr;
    fl_memory* memory = nullptr;
  };
  Side near{Pattern(8192, 1)};
  Side far{Pattern(8192, 2)};
  const char* address = nullptr;
  fl_error error{};
};

TEST_F(CApi, ACallToAPeerThatIsDownFailsFastAndItsStateSaysWhy) {
  const fl_engine_options options{
      .size = sizeof options, .log_level = FL_LOG_ERROR, .fail_fast = true};
  fl_engine* engine = nullptr;
  fl_rpc_client* client = nullptr;
  const std::string gone = address;
  const char* const shard = gone.c_str();
  fl_engine_destroy(std::exchange(far.engine, nullptr));
  Ok(fl_engine_open("tcp", &options, &engine, &error));
  Ok(fl_rpc_client_connect(engine, &shard, 1, nullptr, &client, &error));
  const fl_rpc_call call{.timeout_ns = kLong};
  fl_rpc_response response{};
  EXPECT_EQ(fl_rpc_invoke(client, &call, &response, &error), FL_UNAVAILABLE);
  fl_peer_status peer{};
  Ok(fl_engine_peer(engine, shard, &peer, &error));
  EXPECT_EQ(peer.state, FL_STATE_DOWN);
  EXPECT_THAT(peer.detail, HasSubstr("nothing listens there"));
  fl_rpc_client_destroy(client);
  fl_engine_destroy(engine);
}

TEST_F(CApi, CallsAreAnsweredFailedAndCancelled) {
  std::promise<fl_rpc_request*> held;
  const auto handler = [](void* keeper, fl_rpc_request* request) {
    size_t bytes = 0;
    const void* data = fl_rpc_request_data(request, &bytes);
    switch (fl_rpc_request_method(request)) {
      case 0: fl_rpc_reply(request, data, bytes, nullptr); break;
      case 1: fl_rpc_fail(request, "no such row", nullptr); break;
      default: static_cast<decltype(held)*>(keeper)->set_value(request);
    }
  };
  fl_rpc_server* server = nullptr;
  fl_rpc_client* client = nullptr;
  Ok(fl_rpc_server_start(far.engine, nullptr, handler, &held, &server, &error));
  Ok(fl_rpc_client_connect(near.engine, &address, 1, nullptr, &client, &error));
  fl_rpc_call call{.request = near.bytes.data(),
                   .request_bytes = 8192,
                   .timeout_ns = kLong,
                   .memory = near.memory};
  fl_rpc_response response;
  Ok(fl_rpc_invoke(client, &call, &response, &error));
  EXPECT_TRUE(Bytes(response.data, response.bytes).text() == near.bytes);
  fl_rpc_response_free(&response);
  call.method = 1;
  EXPECT_EQ(fl_rpc_invoke(client, &call, &response, &error), FL_HANDLER_FAILED);
  EXPECT_THAT(error.message, HasSubstr("no such row"));

  call.method = 2;
  std::promise<void> released;
  const auto on_response = [](void*, const fl_error* status, const fl_rpc_response* answer) {
    EXPECT_EQ(std::pair(status->code, answer->outcome), std::pair(FL_CANCELLED, FL_UNKNOWN));
  };
  uint64_t id = 0;
  Ok(fl_rpc_start(client, &call, on_response, Fulfil, &released, &id, &error));
  fl_rpc_request* request = held.get_future().get();
  EXPECT_TRUE(fl_rpc_cancel(client, id));
  released.get_future().get();
  fl_rpc_reply(request, nullptr, 0, nullptr);

  char* text = nullptr;
  Ok(fl_engine_metrics(near.engine, &text, &error));
  EXPECT_THAT(text, HasSubstr("fenceline_rpc_calls_started_total 3\n"));
  fl_free(text);
  Ok(fl_engine_state(near.engine, &text, &error));
  EXPECT_THAT(text, HasSubstr(R"("service":"rpc","state":"ready")"));
  fl_free(text);
  fl_rpc_client_destroy(client);
  fl_rpc_server_destroy(server);
}

TEST_F(CApi, ADrainWaitsForAnswersAndAReplyOutlivesItsEngine) {
  std::promise<fl_rpc_request*> held;
  std::promise<size_t> answered;
  const auto handler = [](void* keeper, fl_rpc_request* request) {
    static_cast<decltype(held)*>(keeper)->set_value(request);
  };
  const auto on_response = [](void* promise, const fl_error*, const fl_rpc_response* response) {
    static_cast<decltype(answered)*>(promise)->set_value(response->bytes);
  };
  fl_rpc_server* server = nullptr;
  fl_rpc_client* client = nullptr;
  const fl_rpc_call call{.timeout_ns = kLong};
  Ok(fl_rpc_server_start(far.engine, nullptr, handler, &held, &server, &error));
  Ok(fl_rpc_client_connect(near.engine, &address, 1, nullptr, &client, &error));
  Ok(fl_rpc_start(client, &call, on_response, nullptr, &answered, nullptr, &error));
  fl_rpc_request* request = held.get_future().get();
  EXPECT_EQ(fl_rpc_server_drain(server, 1, &error), FL_TIMEOUT);
  const std::string reply(size_t{1} << 20, 'x');
  Ok(fl_rpc_reply(request, reply.data(), reply.size(), &error));
  fl_rpc_server_destroy(server);
  fl_engine_destroy(std::exchange(far.engine, nullptr));
  EXPECT_EQ(answered.get_future().get(), reply.size());
  fl_rpc_client_destroy(client);
}

TEST_F(CApi, LentPagesAreWrittenAndTakenBack) {
  std::promise<std::string> notified;
  const fl_transfer_options options{
      .size = sizeof options,
      .on_notification =
          [](void* context, const char*, const void* payload, size_t bytes) {
            static_cast<decltype(notified)*>(context)->set_value(
                std::string(Bytes(payload, bytes).text()));
          },
      .context = &notified};
  fl_transfer_agent* target = nullptr;
  fl_transfer_agent* source = nullptr;
  fl_exposure* loan = nullptr;
  fl_segment* segment = nullptr;
  const uint32_t page = 1;
  Ok(fl_transfer_agent_start(far.engine, &options, &target, &error));
  Ok(fl_transfer_agent_start(near.engine, nullptr, &source, &error));
  Ok(fl_transfer_lend(target, far.memory, 4096, &page, 1, FL_ACCESS_WRITE, &loan, &error));
  Ok(fl_segment_open(source, address, fl_exposure_name(loan), &segment, &error));
  const fl_block block{.bytes = 4096};
  fl_batch batch{.memory = near.memory,
                 .segment = segment,
                 .blocks = &block,
                 .block_count = 1,
                 .timeout_ns = kLong,
                 .notify = "here",
                 .notify_bytes = 4};
  fl_report report;
  Ok(fl_transfer_run(source, &batch, &report, &error));
  EXPECT_EQ(report.blocks[0], FL_DONE);
  fl_report_free(&report);
  EXPECT_EQ(notified.get_future().get(), "here");
  EXPECT_TRUE(far.bytes.substr(4096) == near.bytes.substr(0, 4096));

  std::promise<void> safe;
  std::promise<void> done;
  Ok(fl_exposure_take_back(loan, Fulfil, &safe, &error));
  safe.get_future().get();
  const auto on_done = [](void* promise, const fl_error* status, const fl_report* late) {
    EXPECT_EQ(status->code, FL_STALE);
    EXPECT_EQ(late->blocks[0], FL_NOT_STARTED);
    Fulfil(promise);
  };
  fl_segment_destroy(segment);
  Ok(fl_segment_open(source, address, fl_exposure_name(loan), &segment, &error));
  batch.segment = segment;
  Ok(fl_transfer_submit(source, &batch, on_done, nullptr, &done, nullptr, &error));
  done.get_future().get();
  fl_transfer_agent_destroy(source);
  fl_transfer_agent_destroy(target);
  fl_exposure_destroy(loan);
  fl_segment_destroy(segment);
}

TEST_F(CApi, LayersAreLentTogetherAndSentInASeries) {
  std::array<fl_memory*, 2> caches{};
  for (Side* side : {&near, &far}) {
    const std::array<fl_region, 2> layers{{{&side->bytes[4096], 4096}, {side->bytes.data(), 4096}}};
    Ok(fl_memory_register_regions(side->engine, layers.data(), 2, &caches[side == &far ? 1 : 0],
                                  &error));
  }
  EXPECT_EQ(fl_memory_gpu(caches[0], 1), -1);
  fl_transfer_agent* target = nullptr;
  fl_transfer_agent* source = nullptr;
  fl_exposure* loan = nullptr;
  fl_segment* segment = nullptr;
  const uint32_t page = 3;
  Ok(fl_transfer_agent_start(far.engine, nullptr, &target, &error));
  Ok(fl_transfer_agent_start(near.engine, nullptr, &source, &error));
  Ok(fl_transfer_lend(target, caches[1], 1024, &page, 1, FL_ACCESS_WRITE, &loan, &error));
  Ok(fl_segment_open(source, address, fl_exposure_name(loan), &segment, &error));
  const fl_block shared{.bytes = 1024};
  const fl_block own{.local = 1024, .bytes = 1024};
  fl_region_pair pair{.local = 0, .remote = 0};
  fl_batch batch{.memory = caches[0],
                 .segment = segment,
                 .blocks = &shared,
                 .block_count = 1,
                 .timeout_ns = kLong,
                 .regions = &pair,
                 .region_count = 1,
                 .more = true};
  Refused(fl_transfer_run(source, &batch, nullptr, &error), "size is not set");
  batch.size = sizeof batch;
  Ok(fl_transfer_submit(
      source, &batch, [](void*, const fl_error*, const fl_report*) {}, nullptr, nullptr, nullptr,
      &error));
  pair = {.local = 1, .remote = 1, .blocks = &own, .block_count = 1};
  batch.notify = "";
  batch.more = false;
  Ok(fl_transfer_run(source, &batch, nullptr, &error));
  EXPECT_TRUE(far.bytes.substr(7168) == near.bytes.substr(4096, 1024));
  EXPECT_TRUE(far.bytes.substr(3072, 1024) == near.bytes.substr(1024, 1024));
  fl_segment_destroy(segment);

  for (const bool blocks : {true, false}) {
    Ok(fl_segment_open(source, address, fl_exposure_name(loan), &segment, &error));
    batch.segment = segment;
    fl_batch layer = batch;
    layer.notify = nullptr;
    layer.more = true;
    if (blocks) layer.blocks = nullptr;
    Refused(blocks ? fl_transfer_run(source, &layer, nullptr, &error)
                   : fl_transfer_submit(source, &layer, nullptr, nullptr, nullptr, nullptr, &error),
            "is NULL");
    Refused(fl_transfer_run(source, &batch, nullptr, &error), "an earlier batch with `more`");
    fl_segment_destroy(segment);
  }
  fl_exposure_destroy(loan);
  fl_transfer_agent_destroy(source);
  fl_transfer_agent_destroy(target);
  for (fl_memory* cache : caches) fl_memory_destroy(cache);
}

TEST_F(CApi, ATokenWorksUntilItIsRevoked) {
  fl_token_agent* client = nullptr;
  fl_token_agent* server = nullptr;
  fl_token* token = nullptr;
  Ok(fl_token_agent_start(far.engine, nullptr, &client, &error));
  Ok(fl_token_agent_start(near.engine, nullptr, &server, &error));
  Ok(fl_token_issue(client, far.memory, FL_ACCESS_READ, 10, 100, &token, &error));
  fl_token_request request{
      .op = FL_READ, .token = fl_token_text(token), .memory = near.memory, .timeout_ns = kLong};
  Ok(fl_token_size(request.token, &request.bytes, &error));
  Ok(fl_token_run(server, &request, &error));
  EXPECT_EQ(near.bytes.substr(0, 100), far.bytes.substr(10, 100));

  std::promise<void> safe;
  std::promise<fl_code> done;
  Ok(fl_token_revoke(token, Fulfil, &safe, &error));
  safe.get_future().get();
  const auto on_done = [](void* promise, const fl_error* status) {
    static_cast<decltype(done)*>(promise)->set_value(status->code);
  };
  Ok(fl_token_submit(server, &request, on_done, nullptr, &done, &error));
  EXPECT_EQ(done.get_future().get(), FL_STALE);
  fl_token_destroy(token);
  fl_token_agent_destroy(client);
  fl_token_agent_destroy(server);
}

TEST_F(CApi, ARefusalIsAnEvent) {
  struct Heard {
    std::once_flag once;
    std::promise<std::string> detail;
  } heard;
  const auto on_event = [](void* context, const fl_event* event) {
    auto& into = *static_cast<Heard*>(context);
    if (event->kind == FL_PEER_REFUSED)
      std::call_once(into.once, [&] { into.detail.set_value(event->detail); });
  };
  const fl_engine_options options{.size = sizeof options,
                                  .deployment = "other",
                                  .log_level = FL_LOG_ERROR,
                                  .context = &heard,
                                  .on_event = on_event};
  fl_engine* engine = nullptr;
  fl_rpc_client* client = nullptr;
  Ok(fl_engine_open("tcp", &options, &engine, &error));
  Ok(fl_rpc_client_connect(engine, &address, 1, nullptr, &client, &error));
  EXPECT_THAT(heard.detail.get_future().get(), HasSubstr("deployment"));
  fl_rpc_client_destroy(client);
  fl_engine_destroy(engine);
}

TEST_F(CApi, NoBytesAreNotAllAndNoCallbackIsRefused) {
  fl_token_agent* tokens = nullptr;
  fl_token* token = nullptr;
  uint64_t bytes = 1;
  Ok(fl_token_agent_start(far.engine, nullptr, &tokens, &error));
  Ok(fl_token_issue(tokens, far.memory, FL_ACCESS_WRITE, 0, 0, &token, &error));
  Ok(fl_token_size(fl_token_text(token), &bytes, &error));
  EXPECT_EQ(bytes, 0U);
  const fl_token_request request{.token = fl_token_text(token)};
  Refused(fl_token_submit(tokens, &request, nullptr, nullptr, nullptr, &error), "on_done");
  Refused(fl_token_revoke(token, nullptr, nullptr, &error), "on_safe");
  fl_token_destroy(token);
  fl_token_agent_destroy(tokens);

  fl_transfer_agent* agent = nullptr;
  fl_exposure* exposure = nullptr;
  const uint32_t page = 0;
  Ok(fl_transfer_agent_start(far.engine, nullptr, &agent, &error));
  Refused(fl_transfer_lend(agent, far.memory, 4096, &page, 0, FL_ACCESS_WRITE, &exposure, &error),
          "0 pages");
  Refused(fl_transfer_lend(agent, far.memory, 0, &page, 1, FL_ACCESS_WRITE, &exposure, &error),
          "0 bytes");
  Ok(fl_transfer_expose(agent, "pool", far.memory, FL_ACCESS_WRITE, &exposure, &error));
  Refused(fl_exposure_take_back(exposure, nullptr, nullptr, &error), "on_safe");
  const fl_batch batch{};
  Refused(fl_transfer_submit(agent, &batch, nullptr, nullptr, nullptr, nullptr, &error), "on_done");
  fl_exposure_destroy(exposure);
  fl_transfer_agent_destroy(agent);

  fl_rpc_server* server = nullptr;
  fl_rpc_client* client = nullptr;
  const fl_rpc_call call{};
  Refused(fl_rpc_server_start(far.engine, nullptr, nullptr, nullptr, &server, &error), "handler");
  Ok(fl_rpc_client_connect(near.engine, &address, 1, nullptr, &client, &error));
  Refused(fl_rpc_start(client, &call, nullptr, nullptr, nullptr, nullptr, &error), "on_response");
  fl_rpc_client_destroy(client);
}

TEST_F(CApi, MistakesAreErrorsAndNotCrashes) {
  fl_engine* engine = near.engine;
  Refused(fl_engine_open("tpc", nullptr, &engine, &error), "did you mean 'tcp'");
  EXPECT_EQ(engine, nullptr);
  const fl_engine_options unsized{.epoch = 2};
  Refused(fl_engine_open("tcp", &unsized, &engine, &error), "size is not set");
  Refused(fl_engine_listen(nullptr, "127.0.0.1:0", nullptr, &error), "engine is NULL");
  fl_rpc_client* client = nullptr;
  Refused(fl_rpc_client_connect(near.engine, nullptr, 1, nullptr, &client, &error),
          "shards is NULL");
  EXPECT_EQ(fl_token_run(nullptr, nullptr, nullptr), FL_INVALID_ARGUMENT);
  EXPECT_FALSE(fl_rpc_cancel(nullptr, 1));
  fl_rpc_response response;
  for (const size_t never_set : {size_t{8}, sizeof(fl_rpc_call) + 1, size_t{1} << 40}) {
    const fl_rpc_call call{.size = never_set};
    Refused(fl_rpc_invoke(client, &call, &response, &error), "size is not set");
  }
}

TEST_F(CApi, TheErrorOfACallHasItsOutcome) {
  const auto handler = [](void*, fl_rpc_request* request) { fl_rpc_fail(request, "no", nullptr); };
  fl_rpc_server* server = nullptr;
  fl_rpc_client* client = nullptr;
  Ok(fl_rpc_server_start(far.engine, nullptr, handler, nullptr, &server, &error));
  Ok(fl_rpc_client_connect(near.engine, &address, 1, nullptr, &client, &error));
  const fl_rpc_call call{.timeout_ns = kLong};
  fl_rpc_response response;
  EXPECT_EQ(fl_rpc_invoke(client, &call, &response, &error), FL_HANDLER_FAILED);
  EXPECT_EQ(std::pair(error.outcome, response.outcome), std::pair(FL_DONE, FL_RAN));
  fl_rpc_client_destroy(client);
  fl_rpc_server_destroy(server);
}

// Each operation of its near engine is executed, and then reported as failed.
class CApiWithLostAcks : public CApi {
 protected:
  CApiWithLostAcks() {
    fl_memory_destroy(near.memory);
    fl_engine_destroy(near.engine);
    const fl_engine_options options{
        .size = sizeof options, .faults = "lost-ack every=1", .log_level = FL_LOG_ERROR};
    Ok(fl_engine_open("tcp", &options, &near.engine, &error));
    Ok(fl_memory_register(near.engine, near.bytes.data(), near.bytes.size(), nullptr, &near.memory,
                          &error));
  }
};

TEST_F(CApiWithLostAcks, TheOutcomeOfABatchIsUnknown) {
  fl_transfer_agent* target = nullptr;
  fl_transfer_agent* source = nullptr;
  fl_exposure* exposure = nullptr;
  fl_segment* segment = nullptr;
  Ok(fl_transfer_agent_start(far.engine, nullptr, &target, &error));
  Ok(fl_transfer_agent_start(near.engine, nullptr, &source, &error));
  Ok(fl_transfer_expose(target, "all", far.memory, FL_ACCESS_READ_WRITE, &exposure, &error));
  Ok(fl_segment_open(source, address, "all", &segment, &error));
  const fl_block block{.bytes = 100};
  const fl_batch batch{.op = FL_WRITE,
                       .memory = near.memory,
                       .segment = segment,
                       .blocks = &block,
                       .block_count = 1,
                       .timeout_ns = kLong};
  fl_report report;
  EXPECT_NE(fl_transfer_run(source, &batch, &report, &error), FL_OK);
  EXPECT_EQ(report.blocks[0], FL_FATE_UNKNOWN);
  fl_report_free(&report);
  EXPECT_EQ(error.outcome, FL_FATE_UNKNOWN) << error.message;
  fl_segment_destroy(segment);
  fl_exposure_destroy(exposure);
  fl_transfer_agent_destroy(source);
  fl_transfer_agent_destroy(target);
}

TEST_F(CApiWithLostAcks, TheOutcomeOfATokenRequestIsUnknown) {
  fl_token_agent* owner = nullptr;
  fl_token_agent* agent = nullptr;
  fl_token* token = nullptr;
  Ok(fl_token_agent_start(far.engine, nullptr, &owner, &error));
  Ok(fl_token_agent_start(near.engine, nullptr, &agent, &error));
  Ok(fl_token_issue(owner, far.memory, FL_ACCESS_READ_WRITE, 0, 100, &token, &error));
  const fl_token_request request{.op = FL_WRITE,
                                 .token = fl_token_text(token),
                                 .memory = near.memory,
                                 .bytes = 100,
                                 .timeout_ns = kLong};
  EXPECT_NE(fl_token_run(agent, &request, &error), FL_OK);
  EXPECT_EQ(error.outcome, FL_FATE_UNKNOWN) << error.message;

  std::promise<fl_fate> done;
  const auto on_done = [](void* promise, const fl_error* status) {
    static_cast<decltype(done)*>(promise)->set_value(status->outcome);
  };
  Ok(fl_token_submit(agent, &request, on_done, nullptr, &done, &error));
  EXPECT_EQ(done.get_future().get(), FL_FATE_UNKNOWN);
  fl_token_destroy(token);
  fl_token_agent_destroy(owner);
  fl_token_agent_destroy(agent);
}

}  // namespace
}  // namespace fenceline::test
