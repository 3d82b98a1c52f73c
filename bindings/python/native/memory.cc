// Registering Python's objects. fenceline/_regions.py tells what each of them is.
#include "bindings/python/native/native.h"

namespace fenceline::python {
namespace {

// DLPack's structures, of version 1 and from before it had versions.
struct DlTensor {
  void* data;
  int32_t device_type;
  int32_t device_id;
  int32_t dimensions;
  uint8_t type_code;
  uint8_t bits;
  uint16_t lanes;
  const int64_t* shape;
  const int64_t* strides;
  uint64_t byte_offset;
};
struct DlManagedTensor {
  DlTensor tensor;
  void* context;
  void (*deleter)(DlManagedTensor*);
};
struct DlVersionedTensor {
  enum : uint8_t { kReadOnly = 1, kIsCopied = 2 };
  uint32_t major;
  uint32_t minor;
  void* context;
  void (*deleter)(DlVersionedTensor*);
  uint64_t flags;
  DlTensor tensor;
};

// Takes the tensor from its capsule, and returns what owns it from now on.
template <typename Managed>
std::pair<Managed*, py::capsule> Consume(const py::handle& capsule, const char* name,
                                         const char* used_name) {
  auto* managed = static_cast<Managed*>(PyCapsule_GetPointer(capsule.ptr(), name));
  if (managed == nullptr) throw py::error_already_set();
  PyCapsule_SetName(capsule.ptr(), used_name);
  return {managed, py::capsule(managed, [](void* pointer) {
            auto* ended = static_cast<Managed*>(pointer);
            if (ended->deleter != nullptr) ended->deleter(ended);
          })};
}

py::tuple Describe(const DlTensor& tensor, bool read_only, const py::capsule& owner) {
  const auto listed = [&](const int64_t* first) {
    return std::vector(first, first + (first != nullptr ? tensor.dimensions : 0));
  };
  return py::make_tuple(reinterpret_cast<uintptr_t>(tensor.data) + tensor.byte_offset,
                        listed(tensor.shape), listed(tensor.strides), tensor.bits * tensor.lanes,
                        read_only, owner);
}

py::tuple TakeDlpack(const py::handle& capsule) {
  if (PyCapsule_IsValid(capsule.ptr(), "dltensor_versioned") == 0) {
    const auto [managed, owner] = Consume<DlManagedTensor>(capsule, "dltensor", "used_dltensor");
    return Describe(managed->tensor, false, owner);
  }
  const auto [managed, owner] =
      Consume<DlVersionedTensor>(capsule, "dltensor_versioned", "used_dltensor_versioned");
  if (managed->major != 1 || (managed->flags & DlVersionedTensor::kIsCopied) != 0) {
    throw Error({Code::kUnsupported,
                 "the tensor came as a copy, or in a DLPack later than 1; give its address and "
                 "length"});
  }
  return Describe(managed->tensor, (managed->flags & DlVersionedTensor::kReadOnly) != 0, owner);
}

// Each is a buffer, or a tuple of an address, a length, whether it is read-only, and its owner.
std::unique_ptr<Pinned> Pin(Handle<Engine>& engine, const py::list& objects) {
  auto pinned = std::make_unique<Pinned>();
  std::vector<MemoryRegion> regions;
  for (const py::handle& object : objects) {
    if (py::isinstance<py::tuple>(object)) {
      const auto [address, bytes, read_only, owner] =
          object.cast<std::tuple<uintptr_t, size_t, bool, py::object>>();
      pinned->owners.push_back(owner);
      // NOLINTNEXTLINE(*-int-to-ptr)
      regions.push_back({reinterpret_cast<void*>(address), bytes, {.read_only = read_only}});
    } else {
      const Py_buffer& buffer = pinned->views.emplace_back(object, PyBUF_ANY_CONTIGUOUS).buffer();
      regions.push_back(
          {buffer.buf, static_cast<size_t>(buffer.len), {.read_only = buffer.readonly != 0}});
    }
  }
  const auto each = [&](void (Callbacks::*step)()) {
    return [exposures = pinned->exposures, step] { exposures->ForEach(step); };
  };
  const WithoutGil released;
  pinned->memory =
      Share(engine.Use()->Register(regions),
            {each(&Callbacks::FinishRunning), each(&Callbacks::Withdraw), each(&Callbacks::Wait)});
  return pinned;
}

std::vector<std::pair<size_t, int>> RegionsOf(const Pinned& pinned) {
  const auto memory = pinned.memory->Use();
  std::vector<std::pair<size_t, int>> regions(memory->regions());
  for (size_t index = 0; index < regions.size(); ++index) {
    regions[index] = {memory->bytes(index).size(), memory->gpu(index)};
  }
  return regions;
}

}  // namespace

void Pinned::Release() {
  const std::list<View> released = std::exchange(views, {});
  for (py::object& owner : std::exchange(owners, {})) Drop(owner);
}

Pinned::~Pinned() {
  memory = nullptr;
  Release();
}

void Pinned::Exposures::Add(const CallbacksPtr& callbacks) {
  if (callbacks == nullptr) return;
  const std::scoped_lock lock(mutex_);
  if (list_.size() == list_.capacity()) {
    std::erase_if(list_, std::mem_fn(&std::weak_ptr<Callbacks>::expired));
    list_.reserve(2 * list_.size());
  }
  list_.push_back(callbacks);
}

void Pinned::Exposures::ForEach(void (Callbacks::*step)()) {
  std::unique_lock lock(mutex_);
  const auto list = list_;
  lock.unlock();
  for (const auto& weak : list) {
    if (const CallbacksPtr callbacks = weak.lock()) ((*callbacks).*step)();
  }
}

void DefineMemory(py::module_& module) {
  py::class_<Pinned>(module, "Memory")
      .def("regions", RegionsOf, kUnlocked)
      .def("close", [](Pinned& self) {
        self.memory->Close();
        self.Release();
      });
  module.def("register", Pin);
  module.def("take_dlpack", TakeDlpack);
  module.def("has_buffer",
             [](const py::handle& object) { return PyObject_CheckBuffer(object.ptr()) != 0; });
}

}  // namespace fenceline::python
