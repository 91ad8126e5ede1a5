#include <cerrno>

#include "base/error.h"
#include "base/fork.h"
#include "base/limits.h"
#include "bindings/bindings.h"
#include "engine/operation.h"
#include "image/codecs/registry.h"

namespace pyshard::bindings {
namespace {

py::str steal_text(PyObject* text) {
  if (text == nullptr) throw py::error_already_set();
  return py::reinterpret_steal<py::str>(text);
}

const char* python_name(const IoError& error) {
  if (error.code == ENOENT) return "ShardNotFoundError";
  if (error.code == ENOMEM) return "OutOfMemoryError";
  return error.is_transient() ? "TransientError" : "ReadError";
}

// The one place where the core's errors become Python's.
void translate(std::exception_ptr thrown) {
  const auto raise = [](const char* type, auto&&... arguments) {
    try {
      const py::object error = py::module_::import("pyshard._base.errors").attr(type)(arguments...);
      py::set_error(py::type::handle_of(error), error);
    } catch (py::error_already_set& failure) {
      // The Python code above handles a pending Ctrl-C. If its KeyboardInterrupt left this
      // function, pybind11 would drop it, and report the core's error as a RuntimeError.
      failure.restore();
    }
  };
  try {
    std::rethrow_exception(std::move(thrown));
  } catch (const IoError& error) {
    const py::object key = error.key.empty() ? py::object(py::none()) : to_text(error.key);
    raise(python_name(error), to_text(error.what()), to_path(error.path), key);
  } catch (const NeedsPillow& error) {
    raise("NeedsPillowError", error.what());
  } catch (const DataError& error) {
    raise("DataError", to_text(error.what()));
  } catch (const Cancelled&) {
    raise("CancelledError");
  }
}

}  // namespace

py::str to_text(std::string_view bytes, const char* errors) {
  return steal_text(PyUnicode_DecodeUTF8(bytes.data(), py::ssize_t_cast(bytes.size()), errors));
}

py::str to_path(std::string_view bytes) {
  return steal_text(PyUnicode_DecodeFSDefaultAndSize(bytes.data(), py::ssize_t_cast(bytes.size())));
}

std::string_view contiguous_bytes(const py::buffer_info& view) {
  if (view.ndim != 1 || view.itemsize != 1 || view.strides[0] != 1) {
    throw std::invalid_argument("expected contiguous bytes");
  }
  return {static_cast<const char*>(view.ptr), static_cast<size_t>(view.size)};
}

std::span<uint8_t> writable_bytes(const py::handle& array) {
  if (!py::isinstance<Array<uint8_t>>(array)) throw py::type_error("expected contiguous bytes");
  auto bytes = py::reinterpret_borrow<Array<uint8_t>>(array);
  return {bytes.mutable_data(), static_cast<size_t>(bytes.size())};
}

}  // namespace pyshard::bindings

PYBIND11_MODULE(_core, module) {
  using namespace pyshard;
  // Made now, so that no fork can find them half made.
  shared_state_mutex();
  module.attr("SIMD") = image::kernels().name;
  module.attr("FAST_JPEG") = image::fast_jpeg_enabled();
  module.attr("JSON_LIBRARY") = engine::json_library();

  module.attr("VERSION") = PYSHARD_VERSION;
  module.attr("COMPILER") = PYSHARD_COMPILER;
  module.attr("CODECS") = image::codec_versions();
  module.attr("IMAGE_SIDE_LIMIT") = limits::kImageSide;
  pybind11::register_local_exception_translator(bindings::translate);
  bindings::bind_index(module);
  bindings::bind_keys(module);
  bindings::bind_member(module);
  bindings::bind_order(module);
  bindings::bind_image(module);
  bindings::bind_engine(module);
}
