// The fast path: decodes a part of a JPEG to the same bytes as libjpeg-turbo.
// It never reports an error. Where a method returns false, libjpeg has to judge the image.
#pragma once

#include <array>
#include <optional>
#include <string>
#include <variant>

#include "image/jpeg/planes.h"
#include "image/jpeg/progression.h"
#include "image/jpeg/seek_table.h"
#include "image/jpeg/survey.h"

namespace pyshard::image::jpeg {

using Destination = std::variant<Pixels, RowSink*>;

// One thread reuses it from image to image.
class CropReader {
 public:
  explicit CropReader(const Kernels& kernels) : kernels_(&kernels) {}
  const Kernels& kernels() const { return *kernels_; }

  // `region` lies in the image at 1/`reduction` of its size. `out` has its size, and is RGB or, if
  // the image is, may be grey. Without a `table`, it writes one to `new_table` if that is given.
  bool decode(const Frame& frame, const std::optional<SeekTable>& table, Rect region, int reduction,
              const Destination& out, std::string* new_table = nullptr);

  // Empty for an image that is progressive, too small to afford one, or that is not flawless to its
  // end.
  std::string make_seek_table(std::string_view jpeg, const Frame& frame);

 private:
  // Decodes from one point to the next, or to the right edge of the MCUs that are needed.
  struct Runner {
    DecodeLane lane{};
    Buffer buffer;
    const Point* point = nullptr;  // Null while it is idle.
    int count = 0;

    int16_t* values() const { return reinterpret_cast<int16_t*>(buffer.data()); }
  };

  bool open(const Frame& frame);
  void trim();
  bool find_points(const std::optional<SeekTable>& table, int last_y, std::string* new_table);
  std::string survey_all(std::string_view jpeg);
  void plan_runs(const std::optional<SeekTable>& table);
  void begin_run(Runner& runner);
  bool decode_rows(int first_row, int last_row);
  bool decode_progressive_rows(int last_row);

  Codebook codebook_;
  Planes planes_;
  const Kernels* kernels_;
  const Frame* frame_ = nullptr;
  Bits bits_;
  Progression progression_;
  Survey survey_;
  Points points_;
  std::array<Runner, kDecodeLanes> runners_;
  size_t next_point_ = 0;
  int whole_rows_ = 0;  // The rows of MCUs before this one are in the planes.
};

}  // namespace pyshard::image::jpeg
