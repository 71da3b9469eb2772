// A failed gk_verify is noted in a small file, so that other processes refuse the model on that kind of device too.
//
// One note lies beside the model, where other users and containers find it. One lies in the user's cache, since the
// model's folder may be read-only. The latest note counts, so a pass need not be able to remove a failure.
#pragma once
#include <sys/stat.h>

#include <chrono>
#include <climits>
#include <cstdlib>

#include "file.h"

class Verdict {
 public:
  Verdict(const char* path, const PackedFile::Header& header, std::string device) {
    for (char& letter : device) letter = std::strchr("/ ", letter) ? '_' : letter;
    const std::string name =
        "graphkiln-" + std::to_string(header.crc) + "-" + std::to_string(header.length) + "-" + device + ".verdict";
    if (const std::unique_ptr<char, void (*)(void*)> whole(realpath(path, nullptr), std::free); whole)
      files.push_back(std::string(whole.get(), std::strrchr(whole.get(), '/')) + "/." + name);
    const char *cache = std::getenv("GRAPHKILN_CACHE"), *home = std::getenv("HOME");
    if (cache && *cache) files.push_back(cache + ("/verdicts/" + name));
    else if (home && *home) files.push_back(home + ("/.cache/graphkiln/verdicts/" + name));
  }

  void require_no_failure() const {
    if (const Note found = latest(); *found.complaint) refuse(found.complaint);
  }

  [[noreturn]] static void refuse(const char* reason) {
    fail(GK_UNAVAILABLE,
         "it has failed verification on this kind of device (%s); use another backend, or mend the cause "
         "and verify it again",
         reason);
  }

  // An empty complaint means a pass. A pass is noted only if there is an earlier note to override.
  void note(const std::string& complaint) const {
    const Note before = latest();
    if (complaint.empty() && !before.time) return;
    const long long now = std::chrono::nanoseconds(std::chrono::system_clock::now().time_since_epoch()).count();
    for (const std::string& file : files) {
      for (size_t end = 0; (end = file.find('/', end + 1)) != file.npos;) mkdir(file.substr(0, end).c_str(), 0777);
      if (FILE* own = std::fopen(file.c_str(), "we"))
        std::fprintf(own, "%lld %s", std::max(now, before.time + 1), complaint.c_str()), std::fclose(own);
    }
  }

 private:
  struct Note {
    long long time = 0;
    char complaint[512] = "";
  };
  std::vector<std::string> files;

  Note latest() const {
    Note found;
    for (const std::string& file : files)
      if (FILE* own = std::fopen(file.c_str(), "re")) {
        if (Note each; std::fscanf(own, "%19lld %511[^\1]", &each.time, each.complaint) > 0 && each.time > found.time)
          found = each, found.time = std::min(found.time, LLONG_MAX - 1);
        std::fclose(own);
      }
    return found;
  }
};
