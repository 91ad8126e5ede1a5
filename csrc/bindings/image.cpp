#include <pybind11/native_enum.h>

#include "bindings/bindings.h"
#include "bindings/jobs.h"
#include "engine/image_job.h"
#include "image/codecs/jpeg_check.h"
#include "image/mask.h"

namespace pyshard::bindings {
namespace {

using namespace image;

using engine::ImageJob;

struct ImageHandle final : JobHandle {
  using JobHandle::JobHandle;
};

// `array` is height x width x channels.
Pixels pixels_in(const Array<uint8_t>& array, const DecodeOptions& options) {
  const int channels = array.ndim() == 3 ? static_cast<int>(array.shape(2)) : 0;
  if ((channels == 4 ? 3 : channels) != options.channels) throw py::value_error("wrong channels");
  check_size(array.shape(0), array.shape(1), options);
  const Size size{static_cast<int>(array.shape(0)), static_cast<int>(array.shape(1))};
  return {const_cast<uint8_t*>(array.data()), size, channels, array.shape(1) * channels};
}

std::vector<std::span<uint8_t>> spans_of(const py::tuple& slots) {
  std::vector<std::span<uint8_t>> spans;
  for (const py::handle slot : slots) spans.push_back(writable_bytes(slot));
  return spans;
}

// `image` is a file's bytes, or an array of pixels.
std::unique_ptr<ImageHandle> make_image_job(const std::shared_ptr<Pipeline>& pipeline,
                                            py::object image, uint64_t seed, const py::tuple& slots,
                                            const py::object& owners) {
  ImageJob::Source source;
  if (py::isinstance<py::bytes>(image)) {
    source = std::string_view(image.cast<py::bytes>());
  } else {
    const auto array = image.cast<Array<uint8_t>>();  // This may be a copy.
    source = ImageJob::Decoded{pixels_in(array, pipeline->options()), 1};
    image = array;
  }
  return std::make_unique<ImageHandle>(
      std::make_shared<ImageJob>(pipeline, source, seed, spans_of(slots), std::nullopt),
      py::make_tuple(image, slots, owners));
}

py::tuple run_on_pixels(const std::shared_ptr<Pipeline>& pipeline, const Array<uint8_t>& array,
                        int orientation, uint64_t seed, const py::tuple& slots,
                        const std::optional<Geometry>& leader) {
  const ImageJob::Decoded source{pixels_in(array, pipeline->options()), orientation};
  ImageJob job(pipeline, source, seed, spans_of(slots), leader);
  without_gil([&] { job.work(); });
  job.check();
  return py::make_tuple(take_decoded(job.views()), geometry_of(job.views()));
}

// The size of an image after its EXIF rotation, or nothing if no native codec reads it.
std::optional<Size> native_size(const py::bytes& file, const DecodeOptions& options) {
  const auto decoder = open_image(std::string_view(file), options);
  if (!decoder) return std::nullopt;
  return Orientation(decoder->orientation()).shown(decoder->size());
}

py::object pillow_jpeg(const Pipeline& pipeline, const py::bytes& file) {
  const std::string_view bytes(file);
  const auto jpeg = without_gil([&] { return jpeg_for_pillow(bytes, pipeline.options()); });
  if (!jpeg) return py::none();
  return py::make_tuple(py::bytes(jpeg->stream), jpeg->size, jpeg->components, jpeg->orientation);
}

// `array` is height x width x the bytes of a value.
py::object run_on_values(const MaskPipeline& mask, const Array<uint8_t>& array,
                         const Geometry* leader, const py::tuple& slots) {
  mask.check_size(array.shape(0), array.shape(1));
  const Size size{static_cast<int>(array.shape(0)), static_cast<int>(array.shape(1))};
  const Plane plane{array.data(), size, array.shape(1) * array.shape(2),
                    static_cast<size_t>(array.shape(2))};
  const std::span<uint8_t> slot = slots.empty() ? std::span<uint8_t>() : writable_bytes(slots[0]);
  if (!slots.empty() && slot.size() != mask.slot_bytes()) throw py::value_error("wrong slot");
  std::vector<Transformed> views;
  views.push_back(without_gil([&] { return mask.run(plane, leader, slot.data()); }));
  return take_decoded(views);
}

// For each height and width, those of the first view, in the halves of a number. It is 0 where
// the steps refuse the size, and -1 where their result depends on a draw.
Array<int64_t> shapes_for(const Pipeline& pipeline, const Array<int64_t>& sizes) {
  const auto in = sizes.unchecked<2>();
  if (in.shape(1) != 2) throw py::value_error("expected heights and widths");
  std::vector<int64_t> shapes(in.shape(0));
  without_gil([&] {
    for (py::ssize_t i = 0; i < in.shape(0); ++i) {
      try {
        if (std::min(in(i, 0), in(i, 1)) < 1) continue;
        check_size(in(i, 0), in(i, 1), pipeline.options());
        const Size size{static_cast<int>(in(i, 0)), static_cast<int>(in(i, 1))};
        const auto shape = pipeline.shapes_from(size).front().size;
        shapes[i] = shape ? int64_t{shape->height} << 32 | shape->width : -1;
      } catch (const DataError&) {
        continue;
      }
    }
  });
  return to_array(shapes);
}

py::tuple integers_of(const Geometry& geometry) {
  const Rect& crop = geometry.crop;
  return py::make_tuple(geometry.stored.height, geometry.stored.width, crop.top, crop.left,
                        crop.height, crop.width, geometry.flipped ? 1 : 0);
}

// Returns N x 4 boxes, and the visible share of each.
py::tuple place_boxes(const Geometry& geometry, const Array<double>& boxes, bool upright) {
  const auto in = boxes.unchecked<2>();
  if (in.shape(1) != 4) throw py::value_error("expected four numbers for each box");
  Array<double> placed({in.shape(0), in.shape(1)});
  Array<double> visible(in.shape(0));
  for (py::ssize_t i = 0; i < in.shape(0); ++i) {
    const PlacedBox box = geometry.place({in(i, 0), in(i, 1), in(i, 2), in(i, 3)}, upright);
    std::ranges::copy(box.box, placed.mutable_data(i, 0));
    visible.mutable_at(i) = box.visible;
  }
  return py::make_tuple(placed, visible);
}

Geometry without_rotation(Geometry geometry) {
  geometry.stored = geometry.upright_size();
  geometry.orientation = geometry.decoder_orientation = 1;
  return geometry;
}

void bind_values(py::module_& module) {
  py::native_enum<Dtype>(module, "Dtype", "enum.Enum")
      .value("uint8", Dtype::kUint8)
      .value("float32", Dtype::kFloat32)
      .value("float16", Dtype::kFloat16)
      .value("bfloat16", Dtype::kBfloat16)
      .finalize();
  py::class_<Size>(module, "Size")
      .def(py::init<int, int>())
      .def_readonly("height", &Size::height)
      .def_readonly("width", &Size::width);
  py::class_<Geometry>(module, "Geometry")
      .def_readonly("size", &Geometry::size)
      .def_readonly("orientation", &Geometry::orientation)
      .def_readwrite("decoder_orientation", &Geometry::decoder_orientation)
      .def("without_rotation", without_rotation)
      .def("integers", integers_of)
      .def("applied_orientation", &Geometry::applied_orientation)
      .def("drawn_size", &Geometry::drawn_size)
      .def("place_boxes", place_boxes)
      .def("matrix", &Geometry::matrix);
  py::class_<Format>(module, "Format").def(py::init<Dtype, bool, Values, Values>());
  py::class_<DecodeOptions>(module, "DecodeOptions")
      .def(py::init<int, bool, std::optional<Colour>, double, int64_t>())
      .def_readwrite("upright", &DecodeOptions::upright)
      .def_readwrite("all_frames", &DecodeOptions::all_frames)
      .def_readwrite("keeps_bytes", &DecodeOptions::keeps_bytes);
}

}  // namespace

void bind_image(py::module_& module) {
  bind_values(module);
  bind_steps(module);
  module.def("native_size", native_size);
  py::class_<View>(module, "View").def(py::init<Steps, Format>());
  py::class_<Shape>(module, "Shape")
      .def_readonly("size", &Shape::size)
      .def_readonly("channels", &Shape::channels);
  py::class_<Pipeline, std::shared_ptr<Pipeline>>(module, "Pipeline")
      .def(py::init<DecodeOptions, Steps, std::vector<View>, uint64_t>())
      .def_property_readonly("shapes", &Pipeline::shapes, py::return_value_policy::copy)
      .def("check_size", [](const Pipeline& self, int64_t height,
                            int64_t width) { check_size(height, width, self.options()); })
      .def("shapes_from", &Pipeline::shapes_from)
      .def("shapes_for", shapes_for)
      .def("starting_from", &Pipeline::starting_from)
      .def("preceded_by", &Pipeline::preceded_by)
      .def("giving", &Pipeline::giving)
      .def("jpeg_for_pillow", pillow_jpeg)
      .def("run_on_pixels", run_on_pixels, py::arg(), py::arg(), py::arg(), py::arg(),
           py::arg("leader") = py::none());
  py::class_<MaskPipeline, std::shared_ptr<MaskPipeline>>(module, "MaskPipeline")
      .def(py::init<std::string, std::string, std::optional<Size>, int64_t, std::optional<bool>>())
      .def("check_size", &MaskPipeline::check_size)
      .def("run_on_values", run_on_values);
}

void bind_image_job(py::module_& module) {
  module.def("jpegs_opened", jpegs_opened);
  py::class_<ImageHandle, JobHandle>(module, "ImageJob")
      .def(py::init(&make_image_job))
      .def("take", [](const ImageHandle& self) {
        auto& job = self.as<ImageJob>();
        job.check();
        return take_decoded(job.views());
      });
}

}  // namespace pyshard::bindings
