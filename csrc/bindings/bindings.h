// What the parts of pyshard._core share. pyshard/_core.pyi describes the module.
#pragma once

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <span>
#include <string>
#include <string_view>

#include "image/pipeline.h"

namespace pyshard::bindings {

namespace py = pybind11;

template <typename T>
using Array = py::array_t<T, py::array::c_style>;

template <typename T>
Array<T> to_array(const std::vector<T>& values) {
  return Array<T>(static_cast<py::ssize_t>(values.size()), values.data());
}

// Names in tars need not be UTF-8. As in tarfile, other bytes become lone surrogates.
py::str to_text(std::string_view bytes, const char* errors = "surrogateescape");
py::str to_path(std::string_view bytes);

// Throws std::invalid_argument unless the buffer is plain bytes. It needs no GIL.
std::string_view contiguous_bytes(const py::buffer_info& view);
// The memory of a C-contiguous array of bytes. The caller keeps the array alive.
std::span<uint8_t> writable_bytes(const py::handle& array);

// A Geometry for each view.
py::list geometry_of(const std::vector<image::Transformed>& views);
// Moves the views' values into a `_core.Decoded`.
py::object take_decoded(std::vector<image::Transformed>& views, const std::string& encoded = {});

void bind_engine(py::module_& module);
void bind_image(py::module_& module);
void bind_index(py::module_& module);
void bind_keys(py::module_& module);
void bind_member(py::module_& module);
void bind_order(py::module_& module);
void bind_image_job(py::module_& module);
void bind_results(py::module_& module);
void bind_steps(py::module_& module);
void bind_fetch(py::module_& module);

}  // namespace pyshard::bindings
