// A failed gk_verify is noted in a small file, so that other processes refuse the model on that kind of device too.
//
// One note lies beside the model, where other users and containers find it. One lies in the user's cache, since the
// model's folder may be read-only.
#pragma once
#include <sys/stat.h>

#include <cstdlib>

#include "file.h"

class Verdict {
 public:
  Verdict(const char* path, const PackedFile::Header& header, std::string device) {
    for (char& letter : device) letter = std::strchr("/ ", letter) ? '_' : letter;
    const std::string name =
        "graphkiln-" + std::to_string(header.crc) + "-" + std::to_string(header.length) + "-" + device + ".failed";
    if (const std::unique_ptr<char, void (*)(void*)> whole(realpath(path, nullptr), std::free); whole)
      files.push_back(std::string(whole.get(), std::strrchr(whole.get(), '/')) + "/." + name);
    const char *cache = std::getenv("GRAPHKILN_CACHE"), *home = std::getenv("HOME");
    if (cache && *cache) files.push_back(cache + ("/verdicts/" + name));
    else if (home && *home) files.push_back(home + ("/.cache/graphkiln/verdicts/" + name));
  }

  void require_no_failure() const {
    for (const std::string& file : files)
      if (FILE* note = std::fopen(file.c_str(), "re")) {
        char reason[512] = "";
        reason[std::fread(reason, 1, sizeof reason - 1, note)] = 0, std::fclose(note);
        refuse(reason);
      }
  }

  [[noreturn]] static void refuse(const char* reason) {
    fail(GK_UNAVAILABLE,
         "it has failed verification on this kind of device (%s); use another backend, or mend the cause "
         "and verify it again",
         reason);
  }

  void note_failure(const char* reason) const {
    for (const std::string& file : files) {
      for (size_t end = 0; (end = file.find('/', end + 1)) != file.npos;) mkdir(file.substr(0, end).c_str(), 0777);
      if (FILE* note = std::fopen(file.c_str(), "we")) std::fputs(reason, note), std::fclose(note);
    }
  }

  void note_pass() const {
    for (const std::string& file : files) std::remove(file.c_str());
  }

 private:
  std::vector<std::string> files;
};
