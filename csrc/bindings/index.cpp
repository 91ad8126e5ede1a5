#include "index/index.h"

#include "base/hash.h"
#include "bindings/bindings.h"
#include "bindings/gil.h"
#include "engine/seek_job.h"
#include "index/query.h"
#include "tar/stream.h"

namespace pyshard::bindings {
namespace {

using index::Index;
using index::SeekFile;
using index::SeekFileEncoder;
using index::Segment;

// Segment, entry, name and path.
using ShardTuple = std::tuple<std::shared_ptr<Segment>, size_t, std::string, std::string>;

// It takes the shards one by one, since a second copy of 100,000 would stay in the heap.
std::shared_ptr<Index> make_index(const py::iterable& shards,
                                  const std::vector<std::shared_ptr<SeekFile>>& seek_files) {
  std::vector<index::ShardRef> refs;
  for (const py::handle shard : shards) {
    auto [segment, entry, name, path] = shard.cast<ShardTuple>();
    refs.push_back({std::move(segment), entry, std::move(name), std::move(path)});
  }
  return std::make_shared<Index>(std::move(refs),
                                 Index::SeekFiles(seek_files.begin(), seek_files.end()));
}

py::list describe(const Segment& segment) {
  py::list shards;
  for (const auto& [summary, table] : segment.entries()) {
    const io::Stamp& stamp = summary.stamp;
    shards.append(py::make_tuple(to_path(summary.path), stamp.size, stamp.modified, stamp.changed));
  }
  return shards;
}

// With `names`, the segment is one to publish: it has those in place of paths, and no times.
py::bytes encode(const Index& index, const std::optional<std::vector<std::string>>& names) {
  return without_gil([&] {
    std::vector<std::string> tables(index.shard_count());
    std::vector<index::EntryView> entries;
    for (size_t shard = 0; shard < index.shard_count(); ++shard) {
      tables[shard] = index.table(shard);
      entries.push_back({index.summary(shard), tables[shard]});
      if (!names) continue;
      index::Summary& summary = entries.back().summary;
      summary.path = names->at(shard);
      summary.stamp = {.size = summary.stamp.size};
    }
    return index::encode_segment(entries);
  });
}

Array<uint64_t> sizes(const Index& index) {
  std::vector<uint64_t> bytes(index.shard_count());
  for (size_t shard = 0; shard < bytes.size(); ++shard)
    bytes[shard] = index.summary(shard).stamp.size;
  return to_array(bytes);
}

// A remote shard, through a Python function of begin and end.
class PythonSource final : public io::Source {
 public:
  PythonSource(const py::function& read, uint64_t size) : read_(read), size_(size) {}

  uint64_t size() const override { return size_; }
  void read(uint64_t offset, std::span<char> out) const override {
    const py::buffer_info view = py::buffer(read_(offset, offset + out.size())).request();
    const std::string_view bytes = contiguous_bytes(view);
    if (bytes.size() != out.size()) throw py::value_error("a read gave the wrong size");
    std::ranges::copy(bytes, out.begin());
  }

 private:
  const py::function& read_;
  uint64_t size_;
};

// Returns a segment with the shard's entry. It holds the GIL, which `read` mostly waits without.
py::bytes scan_source(const std::string& name, uint64_t size, int64_t modified, int64_t changed,
                      const std::string& damage, const py::function& read) {
  tar::ScanControl control;
  tar::Listing listing = tar::list_members(PythonSource(read, size), control);
  return without_gil([&] {
    auto [summary, table] = index::encode_entry(tar::group_samples(std::move(listing)));
    summary.path = name;
    summary.stamp = {size, modified, changed};
    if (!damage.empty()) summary.damage = damage;
    const index::EntryView entry{std::move(summary), table};
    return index::encode_segment({&entry, 1});
  });
}

py::tuple stamp_of(const Index& index, size_t shard) {
  const io::Stamp& stamp = index.summary(shard).stamp;
  return py::make_tuple(stamp.size, stamp.modified);
}

using Times = std::map<size_t, int64_t>;  // By shard.

Times times_seen(const Index& index) {
  Times times;
  for (size_t shard = 0; shard < index.shard_count(); ++shard) {
    if (const int64_t time = index.first_seen(shard)) times[shard] = time;
  }
  return times;
}

void expect_times(const Index& index, const Times& times) {
  for (const auto& [shard, time] : times) {
    if (shard >= index.shard_count()) throw py::index_error("no such shard");
    index.first_seen(shard) = time;
  }
}

py::list complaints(const Index& index) {
  py::list found;
  for (size_t shard = 0; shard < index.shard_count(); ++shard) {
    const index::Summary& summary = index.summary(shard);
    if (summary.damage.empty() && summary.warning.empty()) continue;
    found.append(py::make_tuple(shard, to_text(summary.damage), to_text(summary.warning)));
  }
  return found;
}

py::list keys(const Index& index, const Array<int64_t>& samples) {
  const std::span numbers(samples.data(), samples.size());
  std::vector<std::string> texts(numbers.size());
  without_gil([&] {
    for (size_t i = 0; i < numbers.size(); ++i) texts[i] = index.locate(numbers[i]).record.key;
  });
  py::list found;
  for (const std::string& key : texts) found.append(to_text(key));
  return found;
}

py::dict field_counts(const Index& index) {
  py::dict counts;
  for (const auto& [name, count] : index::field_counts(index)) counts[to_text(name)] = count;
  return counts;
}

Array<uint64_t> hash_keys(const Index& index, const Array<int64_t>& samples) {
  const std::span numbers(samples.data(), samples.size());
  return to_array(without_gil([&] { return index::hash_keys(index, numbers); }));
}

std::vector<uint64_t> seek_keys(const Index& index, bool published) {
  std::vector<uint64_t> keys(index.shard_count());
  for (size_t shard = 0; shard < keys.size(); ++shard) {
    keys[shard] = index::seek_key(index.summary(shard), published);
  }
  return keys;
}

void bind_seek_files(py::module_& module) {
  module.attr("SEEK_VERSION") = index::kSeekVersion;
  module.attr("JPEG_EXTENSIONS") = py::tuple(py::cast(engine::kJpegExtensions));
  py::class_<SeekFileEncoder>(module, "SeekFileEncoder")
      .def(py::init())
      .def("head", [](const SeekFileEncoder&) { return py::bytes(SeekFileEncoder::head()); })
      .def_static("end_sizes", &SeekFileEncoder::end_sizes)
      .def("add", &SeekFileEncoder::add)
      .def("tail", [](const SeekFileEncoder& self) { return py::bytes(self.tail()); });
  py::class_<SeekFile, std::shared_ptr<SeekFile>>(module, "SeekFile")
      .def(py::init([](const std::string& path) {
        return without_gil([&] { return std::make_shared<SeekFile>(path); });
      }))
      .def("keys",
           [](const SeekFile& file) {
             py::list keys;
             for (const SeekFile::Section& section : file.sections()) keys.append(section.key);
             return keys;
           })
      .def("section",
           [](const SeekFile& file, size_t n) {
             return py::bytes(io::copy_mapped(file.sections().at(n).bytes));
           })
      .def("section_size",
           [](const SeekFile& file, size_t n) { return file.sections().at(n).bytes.size(); })
      .def("is_intact", [](const SeekFile& file, size_t n) {
        const SeekFile::Section& section = file.sections().at(n);
        try {
          return without_gil([&] { return hash_bytes(io::copy_mapped(section.bytes)); }) ==
                 section.hash;
        } catch (const DataError&) {
          return false;
        }
      });
}

}  // namespace

void bind_index(py::module_& module) {
  module.attr("INDEX_VERSION") = index::kFormatVersion;
  module.def("hash_bytes", [](const py::bytes& bytes) { return hash_bytes(bytes); });

  module.def("scan_source", scan_source);

  py::class_<tar::StreamParser>(module, "TarParser")
      .def(py::init<>())
      .def("feed",
           [](tar::StreamParser& self, const py::bytes& chunk, py::list& files) {
             self.feed(std::string_view(chunk), [&](std::string_view name, std::string_view data) {
               files.append(py::make_tuple(to_text(name), py::bytes(data)));
             });
             return self.has_ended();
           })
      .def("finish", &tar::StreamParser::finish);

  py::class_<Segment, std::shared_ptr<Segment>>(module, "Segment")
      .def_static("open",
                  [](const std::string& path, bool disposable) {
                    return without_gil([&] { return std::make_shared<Segment>(path, disposable); });
                  })
      .def_static("of", [](const std::string& bytes) { return std::make_shared<Segment>(bytes); })
      .def("shards", describe);

  bind_seek_files(module);
  py::class_<Index, std::shared_ptr<Index>>(module, "Index")
      .def(py::init(&make_index))
      .def("starts", [](const Index& index) { return to_array(index.starts()); })
      .def("sizes", sizes)
      .def("stamp", stamp_of)
      .def("times_seen", times_seen)
      .def("expect_times", expect_times)
      .def("encode", encode)
      .def("complaints", complaints)
      .def("fingerprint", index::fingerprint)
      .def("field_counts", field_counts)
      .def("is_sequential",
           [](const Index& index, size_t shard) {
             return without_gil([&] { return index::is_sequential(index, shard); });
           })
      .def("seek_keys", seek_keys)
      .def("attach",
           [](const Index& index, const std::vector<std::shared_ptr<SeekFile>>& files) {
             index.attach({files.begin(), files.end()});
           })
      .def("has_seek_section",
           [](const Index& index, size_t shard) { return index.seek_section(shard) != nullptr; })
      .def("jpeg_bytes",
           [](const Index& index, size_t shard) {
             return without_gil([&] { return engine::jpeg_bytes(index, shard); });
           })
      .def("keys", keys)
      .def("hash_keys", hash_keys)
      .def("samples_lacking", [](const Index& index, const std::vector<index::Sources>& required) {
        return to_array(without_gil([&] { return index::samples_lacking(index, required); }));
      });
}

}  // namespace pyshard::bindings
