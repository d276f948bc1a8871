// Runs a fused model with its library and no Python.
//
//     cc host.c -I ONNXRUNTIME/include -L ONNXRUNTIME/lib -lonnxruntime -o host
//     ./host model.fused.onnx ./model.fused.so 8,256 256
//
// The last arguments are the inputs' shapes. The inputs' bytes come from input0.bin, input1.bin and so on, and
// the outputs' go to output0.bin and so on. profile_*.json lists the ops that ran.

#include <onnxruntime_c_api.h>
#include <stdio.h>
#include <stdlib.h>

enum { MOST = 32 };

static const OrtApi *ort;
static OrtAllocator *allocator;

static void fail(const char *what, const char *subject) {
    fprintf(stderr, "%s%s\n", what, subject);
    exit(1);
}

static void check(OrtStatus *status) {
    if (status) fail("onnxruntime: ", ort->GetErrorMessage(status));
}

#ifdef _WIN32  // where onnxruntime takes wide paths, each of which is needed only during its call
static const wchar_t *path(const char *text) {
    static wchar_t wide[4096];
    mbstowcs(wide, text, 4095);
    return wide;
}
#else
#define path(text) (text)
#endif

static void transfer(OrtValue *tensor, int is_input, size_t number) {
    char name[32];
    void *data;
    size_t bytes;
    snprintf(name, sizeof name, "%s%zu.bin", is_input ? "input" : "output", number);
    check(ort->GetTensorMutableData(tensor, &data));
    check(ort->GetTensorSizeInBytes(tensor, &bytes));
    FILE *file = fopen(name, is_input ? "rb" : "wb");
    if (!file || (is_input ? fread(data, 1, bytes, file) : fwrite(data, 1, bytes, file)) != bytes || fclose(file))
        fail(is_input ? "cannot read a whole tensor from " : "cannot write ", name);
}

static OrtValue *read_input(OrtSession *session, size_t number, char *sizes) {
    int64_t shape[MOST];
    size_t rank = 0;
    for (; *sizes && rank < MOST; sizes += *sizes == ',') shape[rank++] = strtoll(sizes, &sizes, 10);
    if (*sizes) fail("a shape is sizes with commas between them; this is left over: ", sizes);

    OrtTypeInfo *info;
    const OrtTensorTypeAndShapeInfo *declared;
    ONNXTensorElementDataType type;
    check(ort->SessionGetInputTypeInfo(session, number, &info));
    check(ort->CastTypeInfoToTensorInfo(info, &declared));
    if (!declared) fail("an input is not a tensor", "");
    check(ort->GetTensorElementType(declared, &type));
    ort->ReleaseTypeInfo(info);

    OrtValue *tensor;
    check(ort->CreateTensorAsOrtValue(allocator, shape, rank, type, &tensor));
    transfer(tensor, 1, number);
    return tensor;
}

int main(int count, char **arguments) {
    if (count < 3) fail("usage: host MODEL LIBRARY [SHAPE]...", "");
    if (!(ort = OrtGetApiBase()->GetApi(ORT_API_VERSION))) fail("onnxruntime is older than its header", "");

    OrtEnv *environment;
    OrtSessionOptions *options;
    OrtSession *session;
    check(ort->CreateEnv(ORT_LOGGING_LEVEL_WARNING, "host", &environment));
    check(ort->GetAllocatorWithDefaultOptions(&allocator));
    check(ort->CreateSessionOptions(&options));
    check(ort->RegisterCustomOpsLibrary_V2(options, path(arguments[2])));  // all that onnxfuse asks of a host
    check(ort->EnableProfiling(options, path("profile")));
    check(ort->CreateSession(environment, path(arguments[1]), options, &session));
    ort->ReleaseSessionOptions(options);

    size_t inputs, outputs;
    check(ort->SessionGetInputCount(session, &inputs));
    check(ort->SessionGetOutputCount(session, &outputs));
    if (inputs + outputs > MOST) fail("the model has too many inputs and outputs", "");
    if (inputs != (size_t)count - 3) fail("give one shape for each input of ", arguments[1]);
    char *names[MOST];
    OrtValue *values[MOST] = {0};
    for (size_t k = 0; k < inputs; k++) {
        check(ort->SessionGetInputName(session, k, allocator, &names[k]));
        values[k] = read_input(session, k, arguments[3 + k]);
    }
    for (size_t k = 0; k < outputs; k++)
        check(ort->SessionGetOutputName(session, k, allocator, &names[inputs + k]));

    check(ort->Run(session, NULL, (const char *const *)names, (const OrtValue *const *)values, inputs,
                   (const char *const *)names + inputs, outputs, values + inputs));
    for (size_t k = 0; k < outputs; k++) transfer(values[inputs + k], 0, k);

    for (size_t k = 0; k < inputs + outputs; k++) {
        check(ort->AllocatorFree(allocator, names[k]));
        ort->ReleaseValue(values[k]);
    }
    ort->ReleaseSession(session);
    ort->ReleaseEnv(environment);
    return 0;
}
