/* graphkiln: answers from a model that `graphkiln pack` wrote. It is C99, and C++ can include it too.
 *
 * Every function but gk_close and gk_error returns a status, which is 0 on success. After a failure, the outputs of
 * the call hold nothing of use. Any number of threads may use one model at once, until one of them closes it.
 * No pointer that you pass is kept after the call. A call needs 64 KB of stack. Your floating-point settings, such as
 * traps or another rounding, do not apply inside it.
 *
 * A call keeps its working memory for the next, so it allocates only if it needs more than every earlier call did.
 * To pay that cost early, answer a sample of your items after opening. Working memory is not kept if it is over 64 MB,
 * or if the call fails.
 *
 * Golden cases are test items that are stored in the file, with the PyTorch original's answers.
 */
#ifndef GRAPHKILN_H
#define GRAPHKILN_H

#include <stddef.h>
#include <stdint.h>

#ifdef __GNUC__
#define GK_API __attribute__((visibility("default")))
#else
#define GK_API
#endif

#ifdef __cplusplus
extern "C" {
#endif

/* These are the exit statuses of the command line too. */
enum {
  GK_OK = 0,
  GK_CHECK_FAILED = 1, /* The golden cases were answered wrongly, or the network gave NaN or infinity. */
  GK_BAD_INPUT = 2,    /* A file, an item or an argument is wrong, or too large for the memory. */
  GK_UNAVAILABLE = 3,  /* The backend cannot run here, or may not serve. */
  GK_BUG = 4,          /* A fault in graphkiln itself. Please report it. */
  GK_BROKE_OFF = 5     /* The call was interrupted. Only calls from Python can be. */
};

/* The reason for this thread's last failure. The text is valid until the thread's next failure. */
GK_API const char *gk_error(void);

/* ---- A model ---- */

typedef struct gk_model gk_model;

/* Zero means the default in every field. */
typedef struct gk_options {
  const char *backend; /* "native-cpu" or "native-cuda". By default, the faster one that can serve here. */
  int threads;         /* How many threads share one call on the CPU. By default only the caller works. */
  int verify;          /* If not 0, gk_open also runs gk_verify. A pass clears an earlier failure. */
} gk_options;

/* Opens a packed file. The model first answers a few golden cases, and is refused if it gets them wrong.
 * `options` may be NULL. */
GK_API int gk_open(const char *path, const gk_options *options, gk_model **model);

/* Answers all golden cases, and compares them with the PyTorch original's answers. After a failure the model answers
 * nothing, and gk_open refuses the file on this kind of device, until it passes. */
GK_API int gk_verify(gk_model *model);

/* Frees the model. No other call on it may be under way. NULL is allowed. */
GK_API void gk_close(gk_model *model);

typedef enum gk_kind { GK_GRAPHS = 1, GK_FACTOR_GRAPHS, GK_WORDS, GK_TENSORS } gk_kind;

/* What gk_describe fills in. The strings are UTF-8, and last as long as the model. */
typedef struct gk_description {
  gk_kind takes;                   /* The kind of item, which decides the function to call. */
  const char *task, *precision, *backend;
  const char *device;              /* The GPU's name, or the instruction set of the CPU kernels. */
  const char *passed_over;         /* If the GPU was tried first and cannot serve, the reason. Otherwise NULL. */
  size_t outputs;                  /* The length of an answer's row or of a word; or the number of output tensors. */
  const char *const *output_names; /* The name of each class, target or tensor. NULL for words. */
  int output_axes;                 /* 0, 1 or 2: an item of n nodes or variables gets 1, n or n * n rows. */
  size_t inputs;                   /* The number of input tensors, or of factor types. */
  const char *const *input_names;
  const char *json;                /* The rest: labels, shapes, largest sizes, units, the bundle's hashes. */
} gk_description;

GK_API int gk_describe(const gk_model *model, gk_description *description);

/* ---- Graphs ---- */

/* Rows of numbers, one after another. */
typedef struct gk_rows {
  const double *values;
  size_t width;
} gk_rows;

/* A label for each node or edge. Give either numbers or names, spelt exactly as the model has them. */
typedef struct gk_labels {
  const int32_t *numbers;
  const char *const *names;
} gk_labels;

/* An undirected graph. An edge that is listed twice, or in both directions, is one edge. Leave unused fields at 0. */
typedef struct gk_graph {
  size_t num_nodes, num_edges;
  const int32_t *edges; /* Two nodes for each edge, counted from 0. */
  gk_labels node_labels, edge_labels;
  gk_rows node_features, edge_features, positions;
} gk_graph;

/* Writes each graph's rows in turn. `room` is the length of `outputs`.
 *
 * A row has logits, or targets in their own units. The task molecule-classification gives probabilities instead.
 * An ensemble gives its mean for each target, and then its spread for each. */
GK_API int gk_predict_graphs(gk_model *model, const gk_graph *graphs, size_t count, double *outputs, size_t room);

/* ---- Factor graphs ---- */

/* All factors of one type. */
typedef struct gk_factors {
  const char *type;
  size_t count;
  const int32_t *arities;   /* Each factor's number of variables. */
  const int32_t *variables; /* Each factor's variables in turn. */
  gk_rows features;         /* A row for each factor. */
  gk_rows edge_features;    /* A row for each entry of `variables`. */
} gk_factors;

typedef struct gk_factor_graph {
  size_t num_variables, num_types;
  const gk_factors *factors; /* One for each type that the graph has. */
  gk_rows variable_features;
} gk_factor_graph;

/* Writes a row of logits for each variable of each graph in turn. `room` is the length of `outputs`. */
GK_API int gk_predict_factor_graphs(gk_model *model, const gk_factor_graph *graphs, size_t count, double *outputs,
                                    size_t room);

/* ---- Words ---- */

/* Decodes a batch of words. `llr` and `posterior` have log p(1)/p(0) for each bit of each word in turn.
 * They may be the same array. Give 0 for a punctured bit.
 * `is_codeword` gets 1 for each word on which all checks hold, and 0 where decoding has failed. It may be NULL. */
GK_API int gk_decode(gk_model *model, const float *llr, size_t words, float *posterior, uint8_t *is_codeword);

/* ---- A module's own tensors ---- */

typedef enum gk_type { GK_FLOAT32, GK_INT64, GK_INT32, GK_UINT8 /* Or bool. */ } gk_type;

#define GK_MOST_DIMENSIONS 8

/* A contiguous tensor in row-major order: the last dimension runs fastest. */
typedef struct gk_tensor {
  void *data; /* An input is only read. */
  gk_type type;
  size_t dimensions;
  size_t shape[GK_MOST_DIMENSIONS];
  size_t room; /* For an output: how many values `data` has room for. */
} gk_tensor;

/* Answers one item. The tensors are in the order of gk_describe's names. Set each output's data, type and room; the
 * call sets its shape, even if it then finds the room too small. */
GK_API int gk_predict_tensors(gk_model *model, const gk_tensor *inputs, size_t num_inputs, gk_tensor *outputs,
                              size_t num_outputs);

#ifdef __cplusplus
}
#endif
#endif
