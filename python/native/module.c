/* The module, and its exceptions. */
#include "native.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

PyTypeObject *loan_type;
static PyObject *errors; /* millrace._errors */

PyObject *none(void)
{
    return Py_NewRef(Py_None);
}

PyObject *decode(const char *text)
{
    return PyUnicode_DecodeUTF8(text, (Py_ssize_t)strlen(text), "backslashreplace");
}

PyObject *raise_error(int code, const char *message)
{
    PyObject *text = decode(message);
    PyObject *type = text ? PyObject_CallMethod(errors, "type_for", "i", code) : NULL;
    if (type)
        PyErr_SetObject(type, text);
    Py_XDECREF(type);
    Py_XDECREF(text);
    return NULL;
}

PyObject *raise_last_error(int code)
{
    if (code == START_HAS_FAILED)
        return raise_error(MR_ESTATE, "the pipeline failed to start; make another");
    return raise_error(code, mr_last_error());
}

PyObject *raise_inherited(void)
{
    return raise_error(MR_ESTATE, "the pipeline belongs to the process that made it, and this is a "
                                  "forked child; make a pipeline here, or use spawn");
}

static PyObject *version(PyObject *module, PyObject *unused)
{
    (void)module, (void)unused;
    return decode(mr_version());
}

static void exit_with_failure(void)
{
    exit(EXIT_FAILURE);
}

/* Python ignores what its exit handlers raise. This one runs last, after its files are flushed. */
static PyObject *fail_at_exit(PyObject *module, PyObject *unused)
{
    static bool is_registered;
    (void)module, (void)unused;
    if (!is_registered)
        is_registered = Py_AtExit(exit_with_failure) == 0;
    return none();
}

static PyMethodDef functions[] = {
    {"fail_at_exit", fail_at_exit, METH_NOARGS, NULL},
    {"flatten", flatten, METH_O, NULL},
    {"version", version, METH_NOARGS, NULL},
    {0},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "millrace._native", .m_size = -1,
                                 .m_methods = functions};

static PyTypeObject *add_type(PyObject *module, PyType_Spec *spec)
{
    PyTypeObject *type = (PyTypeObject *)PyType_FromSpec(spec);
    return type && PyModule_AddType(module, type) == 0 ? type : NULL;
}

PyMODINIT_FUNC PyInit__native(void)
{
    errno = core_watch_forks();
    if (errno)
        return PyErr_SetFromErrno(PyExc_OSError);
    errors = PyImport_ImportModule("millrace._errors");
    PyObject *module = errors ? PyModule_Create(&definition) : NULL;
    loan_type = module ? add_type(module, &loan_spec) : NULL;
    if (loan_type && add_type(module, &handle_spec))
        return module;
    Py_XDECREF(module);
    return NULL;
}
