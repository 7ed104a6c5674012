/* Where the caller's memory lies. Whether two strided views share an element is hard in general, so
 * this looks for a witness among their first and last elements: it never refuses disjoint slices, and it
 * finds every overlap of dense tensors and of slices along one dimension. */
#include <stdlib.h>

#include "check.h"

static bool is_empty(const cs_operand *operand) { return operand->first == operand->end; }

static bool holds(const cs_operand *operand, uintptr_t address) {
  const convstep_tensor *view = operand->view;
  if (address < operand->first || address >= operand->end)
    return false;
  if (!view)
    return true;
  int64_t rest = (int64_t)(address - operand->first) / cs_element_bytes(view->dtype);
  for (unsigned used = 0; rest > 0;) {
    int widest = -1;
    int64_t step = 0;
    for (int i = 0; i < view->rank; i++)
      if (!(used >> i & 1) && llabs(cs_stride(view, i)) > step) {
        widest = i;
        step = llabs(cs_stride(view, i));
      }
    if (widest < 0)
      return false;
    rest -= cs_min(rest / step, view->shape[widest] - 1) * step;
    used |= 1U << widest;
  }
  return true;
}

static bool is_same_view(const convstep_tensor *a, const convstep_tensor *b) {
  bool same = a->data == b->data && a->dtype == b->dtype && a->rank == b->rank;
  for (int i = 0; i < a->rank; i++)
    same = same && a->shape[i] == b->shape[i] && cs_stride(a, i) == cs_stride(b, i);
  return same;
}

static bool overlap(const cs_operand *a, const cs_operand *b) {
  if (a->end <= b->first || b->end <= a->first || is_empty(a) || is_empty(b))
    return false;
  return holds(a, b->first) || holds(a, b->end - 1) || holds(b, a->first) || holds(b, a->end - 1);
}

static convstep_status check_apart(const cs_operand *output, const cs_operand *operands, int count) {
  for (const cs_operand *other = operands; other < operands + count; other++) {
    if (other == output || !overlap(output, other))
      continue;
    const bool may_alias = output->alias && other->view == output->alias;
    if (!may_alias || !is_same_view(output->view, other->view))
      return cs_fail(CONVSTEP_ERROR_OVERLAP, "%s overlaps %s%s", output->name, other->name,
                     may_alias ? " without being the very same view" : "");
  }
  return CONVSTEP_OK;
}

static convstep_status check_reachable(const convstep_context *context, const char *name, const void *data) {
  if (!data)
    return cs_fail(CONVSTEP_ERROR_ARGUMENT, "%s points to null", name);
  if (context->trust_pointers || !context->backend->check_pointer)
    return CONVSTEP_OK;
  return context->backend->check_pointer(context, name, data);
}

convstep_status cs_check_memory(const convstep_context *context, const cs_operand *operands, int count) {
  for (const cs_operand *operand = operands; operand < operands + count; operand++) {
    const convstep_tensor *view = operand->view;
    if (!view || is_empty(operand))
      continue;
    CS_TRY(check_reachable(context, operand->name, view->data));
    if (!cs_is_aligned(view->data, (size_t)cs_element_bytes(view->dtype)))
      return cs_fail(CONVSTEP_ERROR_ARGUMENT, "%s starts at %p, which is no multiple of its element's size",
                     operand->name, view->data);
  }
  for (const cs_operand *operand = operands; operand < operands + count; operand++)
    if (operand->role & CS_OUTPUT)
      CS_TRY(check_apart(operand, operands, count));
  return CONVSTEP_OK;
}

convstep_status cs_claim_buffer(const convstep_context *context, const char *name, void *buffer, size_t bytes,
                                size_t needed, const cs_operand *operands, int count, char **aligned) {
  if (needed == 0)
    return CONVSTEP_OK;
  if (bytes < cs_with_slack(needed))
    return cs_fail(CONVSTEP_ERROR_WORKSPACE, "%s has %zu bytes, expected at least %zu", name, bytes,
                   cs_with_slack(needed));
  CS_TRY(check_reachable(context, name, buffer));
  const uintptr_t first = (uintptr_t)buffer;
  const cs_operand claimed = {.name = name, .first = first, .end = first + cs_with_slack(needed)};
  *aligned = (char *)buffer + -first % CS_ALIGNMENT;
  return check_apart(&claimed, operands, count);
}
