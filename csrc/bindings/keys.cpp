#include "bindings/bindings.h"
#include "bindings/gil.h"
#include "index/index.h"
#include "index/key_set.h"

namespace pyshard::bindings {
namespace {

using index::Index;
using index::KeySet;

py::bytes key_bytes(py::handle key, const char* errors) {
  if (py::isinstance<py::bytes>(key)) return py::reinterpret_borrow<py::bytes>(key);
  if (!py::isinstance<py::str>(key)) {
    throw py::type_error("keys cannot be mixed with " + py::repr(key).cast<std::string>() +
                         "; give only keys, or only indices");
  }
  PyObject* bytes = PyUnicode_AsEncodedString(key.ptr(), "utf-8", errors);
  if (bytes == nullptr) throw py::error_already_set();
  return py::reinterpret_steal<py::bytes>(bytes);
}

py::tuple pack(const std::vector<int64_t>& bounds, const std::string& text) {
  return py::make_tuple(to_array(bounds), Array<uint8_t>(std::ssize(text), unsigned_data(text)));
}

py::tuple pack_strings(const py::list& keys, const char* errors) {
  std::vector<int64_t> bounds{0};
  std::string text;
  for (const py::handle key : keys)
    bounds.push_back(std::ssize(text.append(key_bytes(key, errors))));
  return pack(bounds, text);
}

py::tuple pack_keys(const Index& index, const Array<int64_t>& samples) {
  const std::span numbers(samples.data(), samples.size());
  std::vector<int64_t> bounds{0};
  std::string text;
  without_gil([&] {
    for (const int64_t n : numbers)
      bounds.push_back(std::ssize(text += index.locate(n).record.key));
  });
  return pack(bounds, text);
}

std::vector<std::string_view> unpack(const Array<int64_t>& bounds, const Array<uint8_t>& bytes) {
  const std::string_view text(reinterpret_cast<const char*>(bytes.data()), bytes.size());
  const int64_t* at = bounds.data();
  std::vector<std::string_view> keys;
  for (py::ssize_t i = 1; i < bounds.size(); ++i) {
    keys.push_back(text.substr(at[i - 1], at[i] - at[i - 1]));
  }
  return keys;
}

py::list unpack_strings(const Array<int64_t>& bounds, const Array<uint8_t>& bytes,
                        const char* errors) {
  py::list texts;
  for (const std::string_view text : unpack(bounds, bytes)) texts.append(to_text(text, errors));
  return texts;
}

}  // namespace

void bind_keys(py::module_& module) {
  module.def("pack_strings", pack_strings);
  module.def("pack_keys", pack_keys);
  module.def("unpack_strings", unpack_strings);
  py::class_<KeySet>(module, "KeySet")
      .def(py::init<bool>(), py::arg("by_number") = false)
      .def("__len__", &KeySet::size)
      .def("make_room", &KeySet::make_room)
      .def("key", [](const KeySet& set, size_t number) { return to_text(set.key(number)); })
      .def("add",
           [](KeySet& set, const Array<int64_t>& bounds, const Array<uint8_t>& bytes) {
             return to_array(set.add(unpack(bounds, bytes)));
           })
      .def("find",
           [](const KeySet& set, const Array<int64_t>& bounds, const Array<uint8_t>& bytes) {
             const auto keys = unpack(bounds, bytes);
             return to_array(without_gil([&] { return set.find(keys); }));
           });
}

}  // namespace pyshard::bindings
