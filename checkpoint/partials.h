#pragma once

#include <functional>
#include <string>
#include <string_view>

#include "checkpoint/tree.h"

namespace fenceline::internal::checkpoint {

// The name under which the file of that path waits.
std::string PartialName(std::string_view path);

// The partial folder, and the locks by which receivers share it. Failures are thrown.
class Partials {
 public:
  // With a tree that only looks, it makes and claims nothing.
  explicit Partials(const Tree& tree);
  // Removes it, if it is empty and no other receiver uses it.
  ~Partials();

  int folder() const { return folder_.get(); }

  // Each throws if another receiver has the claim. That of a root may be shared.
  void ClaimFile(const std::string& path) const;
  void ClaimRoot(const std::string& name, bool shared) const;
  void ReleaseFiles() const;
  void ReleaseRoots() const;
  // Whether any file, of any checkpoint, has partly arrived.
  bool has_files() const;

  // Notes partial files of a root folder, as their names joined. Sweep() removes those that were
  // noted by any run, so that none stays for a file that the checkpoint no longer has.
  void Note(const std::string& root, std::string_view names) const;
  void Sweep(const std::string& root) const;
  // The same for all roots that nobody claims, and that were last noted before that second.
  void SweepAbandoned(time_t before) const;

  // An empty file with no name.
  Descriptor NewScratchFile() const;

 private:
  void Open();
  // Until `visit` returns false.
  void ForEachName(const std::function<bool(const std::string&)>& visit) const;
  void SweepNotes(const std::string& notes_name) const;

  const Tree& tree_;
  const std::string path_;
  Descriptor folder_;
  Descriptor version_;
};

}  // namespace fenceline::internal::checkpoint
