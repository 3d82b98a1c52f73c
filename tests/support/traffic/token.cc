#include <fenceline/token.h>

#include "tests/support/traffic/kinds.h"

namespace fenceline::test {
namespace {

class TokenTraffic final : public Traffic {
 public:
  TokenTraffic(Engine& near, Engine& far, const TrafficOptions& options)
      : Traffic(near, far, options) {
    issuer_ = Keep(issuer_part_, token::Agent::Start(far).value());
    token_ = Keep(token_part_, issuer_->Issue(*far_.memory, token::Access::kReadWrite).value());
    text_ = token_->text();
    buffer_ = Keep(AddPart("Buffer", far_), issuer_->Allocate(size_).value());
    agent_ = Keep(agent_part_, token::Agent::Start(near).value());
    AddPart("Revoke()", far_).end = [this] {
      const auto use = Use({&token_part_});
      if (!use) return;
      const size_t safe = Promise(issuer_part_, "on_safe");
      Made(safe, token_->Revoke([this, safe] { Reclaim(far_), Kept(safe); }));
    };
  }

  void Submit() override {
    const auto use = Use({&agent_part_, near_.memory_part});
    if (!use) return;
    for (const token::Op op : {token::Op::kWrite, token::Op::kRead}) {
      const size_t done = Promise(agent_part_, "on_done");
      const Status status = agent_->Submit(
          Request(op, text_), [this, done](const Status& result) { Kept(done), Answered(result); },
          [this](const Status& /*why*/) { Heard(agent_part_, "on_failure"); });
      Made(done, status);
      Accepted(status);
    }
  }

  Status Exercise() override {
    const Result<token::Token> token = issuer_->Issue(buffer_->memory(), token::Access::kWrite);
    return token.ok() ? agent_->Run(Request(token::Op::kWrite, token->text())) : token.status();
  }

  void CallInherited() override {
    token::Request request = Request(token::Op::kWrite, text_);
    FL_EXPECT_CLOSED(token::Agent::Start(near_.engine));
    FL_EXPECT_CLOSED(issuer_->Allocate(1));
    FL_EXPECT_CLOSED(issuer_->Issue(buffer_->memory(), token::Access::kRead));
    FL_EXPECT_CLOSED(token_->Revoke(kIgnore));
    for (const size_t bytes : {size_, size_t{0}}) {
      request.bytes = bytes;
      FL_EXPECT_CLOSED(agent_->Submit(request, kIgnore));
      FL_EXPECT_CLOSED(agent_->Run(request));
    }
  }

 private:
  token::Request Request(token::Op op, std::string_view text) const {
    const uint64_t offset = op == token::Op::kWrite ? 0 : size_;
    return {op, text, near_.memory, offset, offset, size_, options_.timeout};
  }

  Part& issuer_part_ = AddPart("far Agent", far_, Frees::kMemory);
  Part& token_part_ = AddPart("Token", far_, Frees::kMemory);
  Part& agent_part_ = AddPart("near Agent", near_, Frees::kMemory);
  token::Agent* issuer_ = nullptr;
  token::Token* token_ = nullptr;
  token::Buffer* buffer_ = nullptr;
  token::Agent* agent_ = nullptr;
  std::string text_;
};

}  // namespace

std::unique_ptr<Traffic> StartTokenTraffic(Engine& near, Engine& far,
                                           const TrafficOptions& options) {
  return std::make_unique<TokenTraffic>(near, far, options);
}

}  // namespace fenceline::test
