// Plays a scene for tests/clients/test_csharp.py, and prints what it sees. Usage: Checks SCENE ADDRESS [ARGUMENT...]
using System.Threading.Tasks;

await (Task)typeof(Scenes).GetMethod(args[0])!.Invoke(null, args[1..])!;
