def located(job, checker, worker, case, fault):
    return (), ""
